"""Scoring the policy on held-out tasks, and showing at the end what came of it."""

from collections.abc import Sequence

from nemo_rl.config.environment import EnvConfig
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Task
from nemo_rl.environments.rewards import Rewards
from nemo_rl.metrics import Metrics, by_dataset, combine
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.episode import Episode, batch_from_episodes
from nemo_rl.rollouts.failures import timeout_share
from nemo_rl.runtime.evaluation.accuracy import accuracy_of, verdicts
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.tracking.run_folder import RunFolder


def validation_metrics(
    episodes: Sequence[Episode], group_size: int, rewards: Rewards, env: EnvConfig, gaps: list[float] | None
) -> Metrics:
    """Return the `val/` metrics of the held-out episodes. `gaps` are those of `teacher_gaps`, with a teacher."""
    judged = verdicts(episodes, rewards, env)

    def metrics_of(indices: list[int]) -> Metrics:
        chosen = [episodes[index] for index in indices]
        metrics = combine(episode.metrics for episode in chosen) | timeout_share(chosen)
        metrics["count"] = len(chosen) // group_size
        if gaps:
            tokens = sum(len(episode.tokens) for episode in chosen)
            metrics["teacher_kl"] = sum(gaps[index] for index in indices) / tokens
        if not env.has_a_reward:
            del metrics["reward"]
        return accuracy_of([judged[index] for index in indices]) | metrics

    return by_dataset(range(len(episodes)), [episode.task.dataset for episode in episodes], metrics_of)


def teacher_gaps(episodes: Sequence[Episode], student: Policy, teacher: Policy) -> list[float]:
    """Return for each episode the sum of the student's log-probs less the teacher's."""
    batch = batch_from_episodes(episodes)
    gaps = student.forward(batch, "logprobs")["logprobs"] - teacher.forward(batch, "logprobs")["logprobs"]
    first_samples = [samples[0] for samples in batch.episodes()]
    return batch.sum_per_episode(gaps)[first_samples].tolist()


def best_example(result: RunResult, tasks: Sequence[Task], renderer: PromptRenderer) -> list[str]:
    """Show the held-out task whose reward rose the most, with its first response and its last."""
    folder = RunFolder(result.log_dir)
    steps = [row["step"] for row in result.metrics if "val/count" in row]
    ends = steps[:1] + steps[-1:]
    if not (ends and all(folder.rows_at("validation", step).exists() for step in ends)):
        return []
    before, after = ({row["group"]: row for row in folder.read_rows("validation", step)}.values() for step in ends)
    triples = [
        (task, old, new)
        for task, old, new in zip(tasks, before, after, strict=False)
        if old["prompt"] == new["prompt"] == renderer.template.decode(renderer.prompt_of(task))
    ]
    if not triples:  # the validation data has changed since
        return []
    task, old, new = max(triples, key=lambda triple: triple[2]["reward"] - triple[1]["reward"])
    lines = [f"Example: {task.messages[-1]['content']}"]
    for step, row in {steps[0]: old, steps[-1]: new}.items():
        lines.append(f"  step {step}, reward {row['reward']:g}: {row['response']!r}")
    return lines
