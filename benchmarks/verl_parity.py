"""Values and gradients of every formula that both nemo_rl and the released verl have, on seeded ragged steps.

verl is installed in an environment of its own, where verl_side.py runs. An unexplained difference fails the script.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.advantages.resampling import resampling_weights
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.penalties import estimate_kl
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.losses.rejection import rejected
from nemo_rl.algorithms.ppo import ValueLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.correction import RejectionConfig
from nemo_rl.config.objective import AdvantageConfig, KLRewardConfig, ResamplingConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.config.rollouts import ShapingConfig
from nemo_rl.data.task import Task
from nemo_rl.rollouts.episode import Episode, Turn
from nemo_rl.rollouts.shaping import Shaping

VERL, TOLERANCE, WIDTH = "0.9.1", 1e-5, 24
Step = dict[str, Tensor]  # padded, as verl takes it

AGGREGATIONS = {
    "token_mean": "token-mean",
    "token_sum": "token-sum",
    "sequence_mean": "seq-mean-token-mean",
    "sequence_sum": "seq-mean-token-sum",
    "constant": "seq-mean-token-sum-norm",
}
CLIP, THEIR_CLIP = {"clip_low": 0.15, "clip_high": 0.28}, {"clip_ratio_low": 0.15, "clip_ratio_high": 0.28}
LOSSES = {  # our options, verl's name, and its options
    "ppo_clip": (CLIP, "vanilla", THEIR_CLIP | {"clip_ratio_c": 1e30}),
    "dual_clip": (CLIP | {"dual_clip_ratio": 1.5}, "vanilla", THEIR_CLIP | {"clip_ratio_c": 1.5}),
    "gspo": (CLIP, "gspo", THEIR_CLIP),
    "cispo": ({"min_ratio": 0.85, "max_ratio": 1.28}, "cispo", THEIR_CLIP),
    "sapo": ({}, "sapo", {}),
    "clip_cov": (CLIP | {"cov_fraction": 1}, "clip_cov", THEIR_CLIP | {"policy_loss": {"clip_cov_ratio": 1}}),
    "kl_cov": ({"cov_fraction": 0.1}, "kl_cov", {"policy_loss": {"kl_cov_ratio": 0.1}}),
    "policy_gradient": ({}, "gpg", {}),
    "dro": ({"dro_beta": 0.3}, "dro", {"policy_loss": {"dro_beta": 0.3}}),
    "gmpo": (CLIP, "geo_mean", THEIR_CLIP),
}
REJECTIONS = {  # verl's criteria, its thresholds, and our options
    "token_k1": ("0.4_2", {"token_ratio": [0.5, 2.5]}),
    "seq_sum_k1": ("0.1_2", {"sequence_ratio": [0.5, 10]}),
    "seq_mean_k1": ("0.8_1.1", {"geometric_ratio": [1 / 1.1, 1.25]}),
    "token_k2,seq_mean_k3": ("0.5,0.3", {"max_kl": {"token_k2": 0.5, "mean_k3": 0.3}}),
    "token_k3,seq_sum_k2": ("0.5,3", {"max_kl": {"token_k3": 0.5, "sum_k2": 3}}),
    "seq_max_k2,seq_sum_k3": ("1,3", {"max_kl": {"max_k2": 1, "sum_k3": 3}}),
    "seq_max_k3,seq_mean_k2": ("1,0.3", {"max_kl": {"max_k3": 1, "mean_k2": 0.3}}),
}
ESTIMATORS = {
    "gae": ({"name": "gae", "gamma": 0.9, "lam": 0.8}, "gae"),
    "grpo": ({}, "grpo"),
    "grpo, not normalised": ({"normalize": False}, "grpo"),
    "rloo": ({"name": "rloo"}, "rloo"),
    "reinforce++": ({"name": "reinforce++", "gamma": 0.9}, "reinforce_plus_plus"),
    "reinforce++_baseline": ({"name": "reinforce++_baseline"}, "reinforce_plus_plus_baseline"),
    "remax": ({"name": "remax"}, "remax"),
    "opo": ({"name": "opo"}, "opo"),
    "gpg": ({"name": "gpg"}, "gpg"),
    "pass_at_k": ({"name": "pass_at_k"}, "grpo_passk"),
    "gdpo": ({"name": "gdpo", "parts": {"first": 1.0, "second": 0.5}}, "gdpo"),
    "otb": ({"name": "otb"}, "tir_optimal_token_baseline"),
}


class Case(NamedTuple):
    row: str  # of the table
    ours: Callable[..., list[Tensor]]  # verl_side.py has a function of the same name
    arguments: dict[str, Any]
    theirs: dict[str, Any]
    group_sizes: tuple[int, ...] = (4, 2, 5, 3, 8)
    differs: str = ""  # why, if it is meant to


def cases() -> Iterator[Case]:
    for row, (options, name) in ESTIMATORS.items():
        yield Case(f"advantage {row}", advantages, options, options | {"name": name})
    yield Case("a group of one", advantages, {}, {"name": "grpo"}, (1, 4), "verl keeps its raw reward, and we give 0")
    for (name, (options, theirs, config)), (aggregation, mode) in product(LOSSES.items(), AGGREGATIONS.items()):
        ours = {"loss": options | {"name": name, "aggregation": aggregation}}
        if name not in ("sapo", "gmpo") or aggregation == "sequence_mean":  # the only one that verl's have
            yield Case(f"loss {name}", policy_loss, ours, {"name": theirs, "mode": mode, "config": config})
    for divergence in ("tv", "kl"):
        ours = {"loss": CLIP | {"name": "dppo", "divergence": divergence, "ratio_cap": 1.5}}
        theirs = {"name": f"dppo_{divergence}", "config": THEIR_CLIP | {"clip_ratio_c": 1.5}}
        yield Case("loss dppo, its gradient", policy_gradient, ours, theirs)
    for level, normalize in product(("token", "sequence"), (False, True)):
        ours = {"loss": {"name": "dual_clip"}, "importance_sampling": {"level": level, "normalize": normalize}}
        yield Case(
            "importance sampling", policy_loss, ours, {"name": "vanilla", "level": level, "normalize": normalize}
        )
    for criteria, (thresholds, options) in REJECTIONS.items():
        yield Case("rejection sampling", rejection, options, {"criteria": criteria, "thresholds": thresholds})
    some = {"name": "clip_cov", "config": {"policy_loss": {"clip_cov_ratio": 0.02}}}
    reason = "each draws from the same tokens with a generator of its own"
    yield Case(
        "clip_cov's draw", policy_loss, {"loss": {"name": "clip_cov", "cov_fraction": 0.02}}, some, differs=reason
    )
    for aggregation, mode in AGGREGATIONS.items():
        yield Case("value loss", value_loss, {"aggregation": aggregation}, {"mode": mode})
    for name in ("k1", "k2", "k3", "abs"):
        yield from (Case(f"KL {name} and {name}+", kl, {"name": n}, {"name": n}) for n in (name, f"{name}+"))
        yield Case("KL in the reward, adaptive", kl_reward, {"name": name}, {"name": name})
    for method in ("pow", "max_min", "max_random"):
        yield Case("PF-PPO's weights", resampling, {"method": method}, {"method": method})
    yield Case("DAPO's length penalty", length_penalty, {}, {})


def make_step(seed: int, group_sizes: tuple[int, ...]) -> Step:
    """Shuffled groups of ragged responses, with untrained gaps and rewards for single tokens."""
    torch.manual_seed(seed)
    groups = torch.arange(len(group_sizes)).repeat_interleave(torch.tensor(group_sizes))
    count, places = len(groups), torch.arange(WIDTH)
    lengths = torch.randint(1, WIDTH + 1, (count,))
    is_last = places == lengths[:, None] - 1
    mask = ((places < lengths[:, None]) & (torch.rand(count, WIDTH) > 0.2)) | is_last
    step = {"groups": groups[torch.randperm(count)], "lengths": lengths, "mask": mask, "greedy": torch.rand(count)}
    step["rewards"] = (is_last + 0.1 * torch.randn(count, WIDTH) * mask) * torch.randint(-1, 3, (count, 1))
    step["logprobs"] = -3 * torch.rand(count, WIDTH)
    for name in ("old_logprobs", "reference_logprobs", "sampler_logprobs"):
        step[name] = step["logprobs"] + 0.5 * torch.randn(count, WIDTH)
    step |= {name: 2 * torch.randn(count, WIDTH) for name in ("advantages", "values", "returns")}
    step |= {"first": torch.rand(count), "second": torch.randint(0, 2, (count,)).float()}  # two parts of a reward
    step["old_logprobs"] = step["old_logprobs"].clamp(max=-0.01)  # as some formulas read 1 - p
    return step | {"squared_probs": (2 * step["old_logprobs"]).exp() + 0.1 * torch.rand(count, WIDTH)}


def batch_from_episodes(step: Step) -> Batch:
    """With one token of prompt."""
    padded = {name: torch.nn.functional.pad(own, (1, 0)) for name, own in step.items() if own.dim() == 2}
    mask, padded["token_rewards"] = padded.pop("mask"), padded.pop("rewards")

    def sample(row: int) -> Sample:
        scalars = {"reward": float(step["rewards"][row].double().sum()), "greedy_reward": float(step["greedy"][row])}
        scalars |= {f"reward/{name}": float(step[name][row]) for name in ("first", "second")}
        columns = {name: own[row].numpy() for name, own in padded.items()}
        return Sample([0] * (WIDTH + 1), mask[row].numpy(), int(step["groups"][row]), row, columns, scalars)

    return Batch.from_samples([sample(row) for row in range(len(mask))])


def with_gradient(compute: Callable[[Tensor], Tensor], at: Tensor) -> list[Tensor]:
    value = compute(at.requires_grad_())
    return [value.detach(), torch.autograd.grad(value.sum(), at)[0]]


def advantages(step: Step, **options: Any) -> list[Tensor]:
    batch = Estimator.from_config(AdvantageConfig(**options))(batch_from_episodes(step)).trained_only()
    return [batch["advantages"], *[batch["returns"]] * (options.get("name") == "gae")]


def policy_loss(step: Step, **options: Any) -> list[Tensor]:
    if options["loss"]["name"] == "gmpo":  # verl's is for one advantage in each response
        step = step | {"advantages": step["advantages"][:, :1].expand(-1, WIDTH)}
    loss, batch = PolicyGradientLoss.from_config(GRPOConfig(**options), max_new_tokens=WIDTH), batch_from_episodes(step)
    batch = (loss.with_chosen(batch, batch["logprobs"], 0) if loss.chooser else batch).trained_only()
    weights = loss.weights(batch).double()  # the terms can all but cancel, which leaves an fp32 sum's rounding
    return with_gradient(lambda now: loss.terms(batch, {"logprobs": now})["loss"].double() @ weights, batch["logprobs"])


def policy_gradient(step: Step, **options: Any) -> list[Tensor]:
    """For a loss that verl writes with another value."""
    return policy_loss(step, **options)[1:]


def rejection(step: Step, **options: Any) -> list[Tensor]:
    batch = batch_from_episodes(step).trained_only()
    return [~rejected(batch, batch["old_logprobs"] - batch["sampler_logprobs"], RejectionConfig(**options))]


def value_loss(step: Step, aggregation: str) -> list[Tensor]:
    policy = PolicyGradientLoss.from_config(GRPOConfig(loss={"aggregation": aggregation}), max_new_tokens=WIDTH)
    loss, batch = ValueLoss(0.5, policy.aggregation), batch_from_episodes(step).trained_only()
    return with_gradient(
        lambda now: loss.terms(batch, {"values": now})["loss"] @ loss.weights(batch), batch["logprobs"]
    )


def kl(step: Step, name: str) -> list[Tensor]:
    """At ten times the distance, so that the clamps are met."""
    batch = batch_from_episodes(step).trained_only()
    return with_gradient(lambda now: estimate_kl(name, 10 * now - 10 * batch["reference_logprobs"]), batch["logprobs"])


def kl_reward(step: Step, name: str) -> list[Tensor]:
    reward, batch = (
        KLReward(KLRewardConfig(coeff=0.3, estimator=name, target=0.22, horizon=40)),
        batch_from_episodes(step),
    )
    charged, _ = reward.penalize(batch, {"logprobs": batch["old_logprobs"]})
    coeff = torch.tensor(reward.state_dict()["coeff"])
    return [charged.trained_only()["token_rewards"], charged.scalars["reward"], coeff]


def resampling(step: Step, method: str) -> list[Tensor]:
    return [resampling_weights(batch_from_episodes(step).scalars["reward"], ResamplingConfig(method=method))]


def length_penalty(step: Step) -> list[Tensor]:
    group = [
        Episode(Task([]), 0, (Turn((), n),), np.zeros(n), np.zeros(n), 0, "stop", {}, {}, 1)
        for n in step["lengths"].tolist()
    ]
    shaped = Shaping(ShapingConfig(overlong_buffer=10, overlong_penalty=0.7), WIDTH)(group)
    return [torch.tensor([episode.reward for episode in shaped])]


def install_verl(folder: Path) -> Path:
    uv, python = [sys.executable, "-m", "uv"], folder / "bin" / "python"
    subprocess.run([*uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True)
    packages = [f"verl=={VERL}", "cachetools", "fastapi", "uvicorn", f"torch=={version('torch').partition('+')[0]}"]
    subprocess.run([*uv, "pip", "install", "--quiet", "--no-config", "--python", python, *packages], check=True)
    return python


def difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest, as a share of the largest magnitude in verl's tensor."""
    pairs = [(a.double().flatten(), b.double().flatten()) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, default=Path(".venv-verl"), help="where verl is installed")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    runs = [(case, make_step(seed, case.group_sizes)) for case in cases() for seed in range(args.seeds)]
    with tempfile.TemporaryDirectory() as folder:
        torch.save([(case.ours.__name__, step, case.theirs) for case, step in runs], file := Path(folder, "calls.pt"))
        subprocess.run([install_verl(args.environment), Path(__file__).with_name("verl_side.py"), file], check=True)
        results = torch.load(file)
    rows: dict[tuple[str, str], list[float]] = {}
    for (case, step), theirs in zip(runs, results, strict=True):
        rows.setdefault((case.row, case.differs), []).append(difference(case.ours(step, **case.arguments), theirs))
    print(f"| Against verl {VERL} | Cases | Largest difference | Reason |\n|---|--:|--:|---|")
    for (row, reason), found in rows.items():
        print(f"| {row} | {len(found)} | {max(found):.0e} | {reason} |")
    if wrong := [row for (row, reason), found in rows.items() if not (reason or all(d <= TOLERANCE for d in found))]:
        raise SystemExit(f"These differ by more than {TOLERANCE}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
