"""Deciding whether a run compiles its fused layers.

The decision depends only on the config and the data, so a resumed run makes the same one and rounds alike.
"""

import os
import shutil
from dataclasses import replace

from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.errors import UserError
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

# A device's training FLOPs from which compiling pays: about ten minutes of a laptop's CPU, or five of a large GPU.
_LONG_RUN = {"cpu": 1e14, "cuda": 1e17}
# The variable that names the compiler which torch needs for each device, and the ones that it looks for otherwise.
_COMPILERS = {"cpu": ("CXX", "g++", "clang++"), "cuda": ("CC", "gcc", "clang")}


def with_compiled_layers(plan: RunPlan, tokens: float) -> RunPlan:
    """Return the plan with `compile` settled for each model, in a run that trains on about so many tokens in all."""
    shape = plan.shapes["policy"]
    flops = 6 * plan.sizes_by_role["policy"].active * tokens / shape.world_size
    is_long = flops >= _LONG_RUN[shape.device.type]
    roles = [_settled(role, plan, is_long) for role in plan.roles]
    engine = plan.engine
    if engine:
        engine = replace(engine, compiled=bool(getattr(roles[0].spec.layout, "compile", False)))
    return replace(plan, roles=roles, engine=engine)


def _settled(role: Role, plan: RunPlan, is_long: bool) -> Role:
    layout = role.spec.layout
    if not isinstance(layout, DTensorConfig):
        return role
    shape = plan.shapes[role.home]
    variable, *usual = _COMPILERS[shape.device.type]
    names = [os.environ[variable]] if variable in os.environ else usual
    has_compiler = bool(shape.address) or any(map(shutil.which, names))  # a cluster's nodes may have other programs
    if layout.compile and not has_compiler:
        section = "ppo.critic" if role.name == "critic" else "policy"
        raise UserError(f"{section}.dtensor_cfg.compile needs a compiler, and {' or '.join(names)} is not installed.")
    if layout.compile is None and is_long and has_compiler:
        return replace(role, spec=replace(role.spec, layout=layout.model_copy(update={"compile": True})))
    return role
