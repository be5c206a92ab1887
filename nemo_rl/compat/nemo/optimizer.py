"""The rules for NeMo RL's optimizers and learning-rate schedules."""

import math

from nemo_rl.compat.recipe import Unsupported, View
from nemo_rl.compat.rules import Values


def optimizer(name: str, view: View) -> Values:
    if name.endswith("AdamW8bit"):
        return {"UPDATE.optimizer": "adamw_8bit"}
    if not name.endswith(("AdamW", "FusedAdam")):
        raise Unsupported("the optimizer is AdamW, in 32 or 8 bits, or Megatron's Muon")
    return {}


def value_scale(factor: float, view: View) -> Values:
    """Translate a factor on the value loss. Under Adam it only changes where clipping and epsilon take effect."""
    is_megatron = view["value.megatron_cfg.enabled"]
    norm = view["value.max_grad_norm"]
    max_norm = norm / factor if norm else norm
    eps = view["value.megatron_cfg.optimizer.adam_eps" if is_megatron else "value.optimizer.kwargs.eps"]
    return {"ppo.critic.max_grad_norm": max_norm, "ppo.critic.adam_eps": (eps or 1e-8) / factor}


def megatron_betas(first: float, view: View) -> list[float]:
    return [first, view[".optimizer.adam_beta2"]]


def megatron_schedule(style: str, view: View) -> Values:
    if style not in ("constant", "linear", "cosine"):
        raise Unsupported(f"{style!r} is none of constant, linear and cosine")
    peak = view[".optimizer.lr"]
    values: Values = {"lr_schedule": style}
    if steps := view[".scheduler.lr_warmup_iters"]:
        values |= {
            "warmup_steps": steps,
            "warmup_start_ratio": round((view[".scheduler.lr_warmup_init"] or 0) / peak, 9),
        }
    if style != "constant":
        floor = round((view[".optimizer.min_lr"] or 0) / peak, 9)
        values |= {"min_lr_ratio": floor, "lr_total_steps": view[".scheduler.lr_decay_iters"]}
    return _in_steps(values, view)


def torch_schedule(chain: str | list[Values], view: View) -> Values:
    """Translate a chain of torch's schedulers: an optional linear warm-up, and then constant, cosine or linear."""
    if isinstance(chain, str):
        chain = [{"name": chain, "kwargs": view.under(".scheduler.kwargs")}]
    parts = [(entry["name"].rpartition(".")[2], entry.get("kwargs") or {}) for entry in chain if "name" in entry]
    milestones = [step for entry in chain for step in entry.get("milestones", ())]
    values: Values = {}
    switch = milestones[0] if milestones else math.inf
    match parts:
        case [("LinearLR", rise), *rest] if rise.get("end_factor", 1) == 1 and switch >= rise.get("total_iters", 5):
            steps = rise.get("total_iters", 5)
            parts = rest
            values = {"warmup_steps": steps, "warmup_start_ratio": rise.get("start_factor", 1 / 3)}
    start = values.get("warmup_steps", 0)
    match parts:
        case [] | [("ConstantLR", {"factor": 1})]:
            pass
        case [("CosineAnnealingLR", fall)] if milestones in ([], [start]):
            floor = fall.get("eta_min", 0) / view[".optimizer.kwargs.lr"]
            values |= {
                "lr_schedule": "cosine",
                "lr_total_steps": start + fall["T_max"],
                "min_lr_ratio": round(floor, 9),
            }
        case [("LinearLR", {"start_factor": 1} as fall)] if milestones in ([], [start]):
            values |= {
                "lr_schedule": "linear",
                "lr_total_steps": start + fall["total_iters"],
                "min_lr_ratio": fall["end_factor"],
            }
        case _:
            raise Unsupported("a schedule is a linear warm-up, and then constant, linear or a cosine")
    return _in_steps(values, view)


def _in_steps(schedule: Values, view: View) -> Values:
    """Return a schedule under its native keys. In PPO, NeMo RL's advances after each of a step's passes."""
    passes = 1
    if view.algorithm == "ppo":
        critic_passes = view["ppo.critic_ppo_epochs"] if view.row.role == "critic" else None
        passes = critic_passes or view["ppo.ppo_epochs"] or 1
    lengths = {name: schedule[name] for name in ("warmup_steps", "lr_total_steps") if schedule.get(name)}
    schedule = schedule | {name: math.ceil(length / passes) for name, length in lengths.items()}
    return {f"UPDATE.{name}": value for name, value in schedule.items()}
