"""Scoring the policy on held-out tasks, and showing at the end what came of it."""

from nemo_rl.metrics import Metrics, by_dataset, combine
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.rollouts.timeouts import timeout_share
from nemo_rl.runtime.evaluation.accuracy import accuracy_of, verdicts
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.rl.annotation import Annotator
from nemo_rl.runtime.rl.plan import Plan
from nemo_rl.tracking.run_folder import RunFolder


def validate(run: Run, plan: Plan, rollouts: Rollouts, annotator: Annotator, step: int) -> Metrics:
    """The seeds are the same at every step, so that only the policy differs."""
    each = run.config.rl.val_generation.num_generations_per_prompt
    episodes = rollouts.play(plan.val_tasks, plan.val_sampling, each, "validation")
    run.folder.write_rows("validation", step, map(rollouts.record, episodes))
    env, gaps = run.config.rl.env, annotator.teacher_gap(episodes)
    judged = verdicts(episodes, rollouts.rewards, env)

    def scores(rows: list[int]) -> Metrics:
        some = [episodes[row] for row in rows]
        metrics = combine(episode.metrics for episode in some) | timeout_share(some) | {"count": len(some) // each}
        if gaps:
            metrics["teacher_kl"] = sum(gaps[row] for row in rows) / sum(len(episode.tokens) for episode in some)
        if not env.has_a_reward:
            del metrics["reward"]
        return accuracy_of([judged[row] for row in rows]) | metrics

    return by_dataset(range(len(episodes)), [episode.task.dataset for episode in episodes], scores)


def best_example(result: RunResult, plan: Plan) -> list[str]:
    """The task whose reward rose the most."""
    steps, renderer = [row["step"] for row in result.metrics if "val/count" in row], plan.rollouts.renderer
    folder, ends = RunFolder(result.log_dir), steps[:1] + steps[-1:]
    if not (ends and all(folder.rows_at("validation", step).exists() for step in ends)):
        return []
    before, after = ({row["group"]: row for row in folder.read_rows("validation", step)}.values() for step in ends)
    triples = [
        (task, old, new)
        for task, old, new in zip(plan.val_tasks, before, after, strict=False)
        if old["prompt"] == new["prompt"] == renderer.template.decode(renderer.prompt(task.messages, task.tools))
    ]
    if not triples:  # the validation data has changed since
        return []
    task, old, new = max(triples, key=lambda triple: triple[2]["reward"] - triple[1]["reward"])
    rows = {steps[0]: old, steps[-1]: new}
    return [f"Example: {task.messages[-1]['content']}"] + [
        f"  step {step}, reward {row['reward']:g}: {row['response']!r}" for step, row in rows.items()
    ]
