"""verl's side of verl_parity.py. It reads calls from a file, and replaces them with their results."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.ray_trainer import apply_kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights, compute_rollout_rejection_mask
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.reward_manager.dapo import DAPORewardManager

Step = dict[str, Tensor]


def with_gradient(compute: Callable[[Tensor], Tensor], step: Step) -> list[Tensor]:
    value = compute(at := step["logprobs"].clone().requires_grad_())
    return [value.detach(), torch.autograd.grad(value.sum(), at)[0][step["mask"]]]


def advantages(
    step: Step,
    name: str,
    gamma: float = 1,
    lam: float = 1,
    normalize: bool = True,
    parts: dict[str, float] | None = None,
) -> list[Tensor]:
    arguments: dict[str, Any] = {"token_level_rewards": step["rewards"].clone(), "response_mask": step["mask"].float()}
    if name == "gae":
        arguments |= {"values": step["values"], "gamma": gamma, "lam": lam}
    elif name == "grpo":
        arguments |= {"index": step["groups"].numpy(), "norm_adv_by_std_in_grpo": normalize}
    else:
        arguments |= {"index": step["groups"].numpy(), "reward_baselines": step["greedy"]}
        arguments["config"] = AlgoConfig(gamma=gamma)
    if parts:
        arguments["config"] = AlgoConfig(gdpo_reward_keys=list(parts), gdpo_reward_weights=list(parts.values()))
        arguments["non_tensor_batch"] = {part: step[part].numpy() for part in parts}
        attended = torch.arange(step["mask"].shape[1] + 1) <= step["lengths"][:, None]
        arguments["batch"] = {"prompts": attended[:, :1], "attention_mask": attended}
    if name.endswith("optimal_token_baseline"):
        arguments |= {"old_log_probs": step["old_logprobs"], "sum_pi_squared": step["squared_probs"]}
    results = core_algos.get_adv_estimator_fn(name)(**arguments)
    return [each[step["mask"]] for each in results[: 1 + (name == "gae")]]


def policy_loss(
    step: Step,
    name: str,
    mode: str = "token-mean",
    config: dict[str, Any] | None = None,
    level: str | None = None,
    normalize: bool = False,
) -> list[Tensor]:
    step = {key: own.double() if own.is_floating_point() else own for key, own in step.items()}  # for an exact sum
    options, mask = dict(config or {}), step["mask"].float()
    options["policy_loss"] = PolicyLossConfig(**options.get("policy_loss", {}))
    actor = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **options)
    gap = step["old_logprobs"] - step["sampler_logprobs"]
    weights = compute_rollout_correction_weights(gap, mask, level, 2.0, normalize)[0] if level else None
    if name == "geo_mean":
        step["advantages"] = step["advantages"][:, :1].expand_as(mask)
    loss = core_algos.get_policy_loss_fn(name)
    return with_gradient(
        lambda now: loss(step["old_logprobs"], now, step["advantages"], mask, mode, actor, weights)[0], step
    )


def policy_gradient(step: Step, **arguments: Any) -> list[Tensor]:
    return policy_loss(step, **arguments)[1:]


def rejection(step: Step, criteria: str, thresholds: str) -> list[Tensor]:
    gap = step["old_logprobs"] - step["sampler_logprobs"]
    return [compute_rollout_rejection_mask(gap, step["mask"].float(), criteria, thresholds)[0][step["mask"]]]


def value_loss(step: Step, mode: str) -> list[Tensor]:
    rest = step["returns"], step["values"], step["mask"].float(), 0.5, mode
    return with_gradient(lambda now: core_algos.compute_value_loss(now, *rest)[0], step)


def kl(step: Step, name: str) -> list[Tensor]:
    reference = 10 * step["reference_logprobs"]
    return with_gradient(lambda now: core_algos.kl_penalty(10 * now, reference, name)[step["mask"]], step)


def kl_reward(step: Step, name: str) -> list[Tensor]:
    controller = core_algos.AdaptiveKLController(0.3, 0.22, 40)
    tensors = {"response_mask": step["mask"].float(), "token_level_scores": step["rewards"]}
    tensors |= {"old_log_probs": step["old_logprobs"], "ref_log_prob": step["reference_logprobs"]}
    rewards = apply_kl_penalty(DataProto.from_dict(tensors), controller, name)[0].batch["token_level_rewards"]
    return [rewards[step["mask"]], rewards.sum(1), torch.tensor(float(controller.value))]


def resampling(step: Step, method: str) -> list[Tensor]:
    """The weights that it draws with."""
    with patch("torch.multinomial", wraps=torch.multinomial) as draw:
        core_algos.compute_pf_ppo_reweight_data(DataProto.from_dict({"token_level_scores": step["rewards"]}), method)
    return [draw.call_args.args[0]]


def length_penalty(step: Step) -> list[Tensor]:
    count, width = step["mask"].shape
    tokens, attended = (
        torch.zeros(count, width + 1, dtype=torch.long),
        torch.arange(width + 1) <= step["lengths"][:, None],
    )
    tensors = {"prompts": tokens[:, :1], "responses": tokens[:, 1:], "attention_mask": attended.long()}
    rows = {"reward_model": np.array([{"ground_truth": ""}] * count), "data_source": np.array([""] * count, object)}
    tokenizer = SimpleNamespace(decode=lambda *_, **__: "", eos_token="<eos>")
    buffer = SimpleNamespace(enable=True, len=10, penalty_factor=0.7, log=False)
    manager = DAPORewardManager(tokenizer, 0, lambda **_: 1.0, max_resp_len=width, overlong_buffer_cfg=buffer)
    return [manager(DataProto.from_dict(tensors, rows)).sum(1)]


if __name__ == "__main__":
    torch.manual_seed(0)
    calls = torch.load(sys.argv[1])
    torch.save([globals()[name](step, **arguments) for name, step, arguments in calls], sys.argv[1])
