"""Scoring the policy on held-out tasks, and saying at the end what came of it."""

import json
import shlex

from nemo_rl.algorithms.preflight import Plan
from nemo_rl.algorithms.run import Run, RunResult
from nemo_rl.metrics import Metrics, combine, prefixed, timed
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Rollouts


def validate(run: Run, plan: Plan, rollouts: Rollouts, step: int) -> Metrics:
    """One episode for every task. Its seeds are the same at every step, so that only the policy differs."""
    metrics = Metrics()
    with timed(metrics, "validation"):
        episodes = rollouts.play(plan.val_tasks, plan.val_sampling, 1, "validation")
    run.folder.write_rows("validation", step, map(rollouts.record, episodes))
    metrics |= prefixed("val", _scores(episodes))
    datasets = dict.fromkeys(episode.task.dataset for episode in episodes)
    for name in datasets if len(datasets) > 1 else ():
        metrics |= prefixed(f"val/{name}", _scores([e for e in episodes if e.task.dataset == name]))
    return metrics


def _scores(episodes: list[Episode]) -> Metrics:
    return combine({"accuracy": e.reward >= 1} | e.metrics for e in episodes) | {"count": len(episodes)}


def summary(result: RunResult, plan: Plan) -> str:
    lines = [""]
    if validated := [row for row in result.metrics if "val/accuracy" in row]:
        first, last = validated[0], validated[-1]
        for name in ["accuracy"] + ["reward"] * (last["val/reward"] != last["val/accuracy"]):
            before = f"{first[f'val/{name}']:.3f} before, " if first["step"] == 0 else ""
            lines.append(f"Held-out {name}: {before}{last[f'val/{name}']:.3f} after ({last['val/count']} prompts)")
        lines += _example(result, plan, first["step"], last["step"])
    lines.append(f"Run folder: {result.log_dir}")
    if result.model:
        lines.append(f"Model: {result.model}")
    else:
        lines.append(f"Model: {result.checkpoint}\nTo use it: nemo-rl export {shlex.quote(str(result.checkpoint))} OUT")
    return "\n".join(lines)


def _example(result: RunResult, plan: Plan, first: int, last: int) -> list[str]:
    """The task whose reward rose the most."""
    files = [result.log_dir / "validation" / f"step_{step}.jsonl" for step in (first, last)]
    if not all(file.exists() for file in files):
        return []
    before, after = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in files)
    triples = [
        (task, old, new)
        for task, old, new in zip(plan.val_tasks, before, after, strict=False)
        if old["prompt"]
        == new["prompt"]
        == plan.renderer.text(plan.renderer.prompt(task.messages), special_tokens=True)
    ]
    if not triples:  # the validation data has changed since
        return []
    task, old, new = max(triples, key=lambda triple: triple[2]["reward"] - triple[1]["reward"])
    rows = {first: old, last: new}
    return [f"Example: {task.messages[-1]['content']}"] + [
        f"  step {step}, reward {row['reward']:g}: {row['response']!r}" for step, row in rows.items()
    ]
