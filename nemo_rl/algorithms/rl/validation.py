"""Scoring the policy on held-out tasks, and showing at the end what came of it."""

import json

from nemo_rl.algorithms.result import RunResult
from nemo_rl.algorithms.rl.plan import Plan
from nemo_rl.algorithms.run import Run
from nemo_rl.metrics import Metrics, by_dataset, combine
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Rollouts


def validate(run: Run, plan: Plan, rollouts: Rollouts, step: int) -> Metrics:
    """One episode for every task. Its seeds are the same at every step, so that only the policy differs."""
    episodes = rollouts.play(plan.val_tasks, plan.val_sampling, 1, "validation")
    run.folder.write_rows("validation", step, map(rollouts.record, episodes))

    def scores(some: list[Episode]) -> Metrics:
        # A reward model's scores do not say what is right.
        accuracy = {} if run.config.rl.env.reward_model else combine({"accuracy": e.reward >= 1} for e in some)
        return accuracy | combine(episode.metrics for episode in some) | {"count": len(some)}

    return by_dataset(episodes, [episode.task.dataset for episode in episodes], scores)


def best_example(result: RunResult, plan: Plan) -> list[str]:
    """The task whose reward rose the most."""
    steps, renderer = [row["step"] for row in result.metrics if "val/count" in row], plan.rollouts.renderer
    files = [result.log_dir / "validation" / f"step_{step}.jsonl" for step in steps[:1] + steps[-1:]]
    if not (files and all(file.exists() for file in files)):
        return []
    before, after = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in files)
    triples = [
        (task, old, new)
        for task, old, new in zip(plan.val_tasks, before, after, strict=False)
        if old["prompt"]
        == new["prompt"]
        == renderer.text(renderer.prompt(task.messages, task.tools), special_tokens=True)
    ]
    if not triples:  # the validation data has changed since
        return []
    task, old, new = max(triples, key=lambda triple: triple[2]["reward"] - triple[1]["reward"])
    rows = {steps[0]: old, steps[-1]: new}
    return [f"Example: {task.messages[-1]['content']}"] + [
        f"  step {step}, reward {row['reward']:g}: {row['response']!r}" for step, row in rows.items()
    ]
