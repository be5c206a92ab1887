"""Kill a run's processes at seeded random moments, and check that it still ends as an unbroken run does.

A killed driver is started again, as a scheduler would. All else is the run's own doing.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tests.support.models import save_tiny_model
from tests.support.runs import read_rows, stage_overrides, weights_of
from tests.support.victim import Victim

TARGETS = ("driver", "trainer", "engine", "reward")
MOMENTS = ("in a step", "in a save", "soon after the last fault")
STEPS_PER_FAULT = 16  # so that a fast machine does not finish before the last fault


class Scenario(NamedTuple):
    algorithm: str
    overrides: list[str]
    is_synchronous: bool = True


SCENARIOS = {
    "GRPO with KL, 2 ranks and 2 engines": Scenario("grpo", ["cluster.workers_per_node=2", "grpo.kl_coeff=0.1"]),
    "PPO with an adaptive KL, saving in the background": Scenario(
        "ppo",
        [
            "generation.cluster.workers_per_node=1",
            "ppo.kl_reward={coeff: 0.1, target: 0.01, horizon: 100}",
            "checkpoint.save_in_background=true",
        ],
    ),
    "asynchronous GRPO": Scenario("grpo", ["grpo.max_staleness=2"], is_synchronous=False),
}


def strike(run: Victim, target: str, moment: str, dice: random.Random) -> None:
    if moment == "in a save":
        run.wait_for_steps(1)
        run.wait_until(lambda: any(run.folder.glob("checkpoints/.partial*/policy")), pause=0.001)
    elif moment == "in a step":
        run.wait_for_steps(dice.randint(1, 2))
    time.sleep(dice.uniform(0, 0.02 if moment == "in a save" else 0.5))
    draw, killed = dice.random(), False
    while not killed:
        candidates = run.wait_until(lambda: run.find(target))
        with suppress(psutil.NoSuchProcess):
            candidates[int(draw * len(candidates))].kill()
            killed = True
    if target == "driver":
        run.process.wait()
        run.start()


def prompts_of(folder: Path, steps: int) -> list[Counter[str]]:
    return [Counter(row["prompt"] for row in read_rows(folder / f"rollouts/step_{n + 1}.jsonl")) for n in range(steps)]


def survive(scenario: Scenario, faults: list[tuple[str, str]], seed: int, folder: Path, model: str) -> str:
    """Raise unless the run ends as it should. Return what it printed."""
    own, steps, dice = scenario.algorithm, STEPS_PER_FAULT * len(faults), random.Random(seed)
    overrides = [*stage_overrides(own, folder, model), *scenario.overrides, f"{own}.max_num_steps={steps}"]
    overrides += ["checkpoint.save_freq=2", f"recovery.max_restarts={len(faults)}", f"{own}.learning_rate=1e-4"]
    with Victim(folder / "unbroken", own, overrides) as unbroken:
        unbroken.finish()
    with Victim(folder / "broken", own, overrides) as broken:
        for target, moment in faults:
            strike(broken, target, moment, dice)
        broken.finish()
    assert [row["step"] for row in read_rows(broken.folder / "metrics.jsonl")] == list(range(steps + 1))
    assert prompts_of(broken.folder, steps) == prompts_of(unbroken.folder, steps)
    if scenario.is_synchronous:
        ours, theirs = (weights_of(run.folder / f"checkpoints/step_{steps}") for run in (broken, unbroken))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return broken.output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice = random.Random(args.seed)
    faults = [(dice.choice(TARGETS), dice.choices(MOMENTS, [2, 2, 1])[0]) for _ in range(args.faults)]
    print(f"| Run | {' | '.join(TARGETS)} | of them in a save | Outcome |\n|---|{'--:|' * 5}---|")
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        own = faults[index :: len(SCENARIOS)]
        with tempfile.TemporaryDirectory() as folder:
            survive(scenario, own, args.seed, Path(folder), save_tiny_model(Path(folder, "model"), "llama"))
        counts = Counter(word for fault in own for word in fault)
        outcome = "the same weights, bit for bit" if scenario.is_synchronous else "each prompt trained once"
        print(f"| {name} | {' | '.join(str(counts[key]) for key in (*TARGETS, 'in a save'))} | {outcome} |", flush=True)


if __name__ == "__main__":
    main()
