"""Restating the parallel layouts that only other libraries allow. A layout never changes the result."""

import math
from itertools import product

from nemo_rl.compat.translation import Translation, Verdict
from nemo_rl.config.parallel import DTensorConfig, Layout, MegatronConfig

_LAYOUTS: tuple[type[Layout], ...] = (DTensorConfig, MegatronConfig)


def fit_layouts(result: Translation) -> None:
    _share_megatron(result)
    _fit_experts(result)


def _share_megatron(result: Translation) -> None:
    """Give a critic the policy's sizes where the two share devices, and with them Megatron's process groups."""
    values = result.values
    policy = "policy.megatron_cfg"
    critic = "ppo.critic.megatron_cfg"
    has_own_devices = any(value for key, value in values.items() if key.startswith("ppo.critic.cluster."))
    if has_own_devices or not (values.get(f"{policy}.enabled") and values.get(f"{critic}.enabled")):
        return
    for name in MegatronConfig.size_keys:
        size = values.get(f"{policy}.{name}") or 1
        key = f"{critic}.{name}"
        if (values.get(key) or 1) != size:
            values[key] = size
            source = result.sources.setdefault(key, result.sources[f"{critic}.enabled"])[0]
            result.verdicts[source] = Verdict("replaced", "the critic shares the policy's GPUs, and so has its sizes")


def _fit_experts(result: Translation) -> None:
    """Restate an expert-parallel size that also spans the tensor-parallel ranks, as it may in the other libraries.

    Here those ranks split each expert's units instead, so with the smaller size a worker holds no more than there.
    """
    values = result.values
    for role, layout in product(("policy", "ppo.critic"), _LAYOUTS):
        keys = [f"{role}.{layout.backend}_cfg.{name}" for name in layout.size_keys]
        cluster = f"{role}.cluster" if values.get(f"{role}.cluster.gpus_per_node") else "cluster"
        numbers = [values.get(key) or 1 for key in (*keys, f"{cluster}.num_nodes", f"{cluster}.gpus_per_node")]
        if not all(isinstance(number, int) and number > 0 for number in numbers):  # validation will name it
            continue
        tensor, _, pipeline, expert, nodes, gpus = numbers
        data_ranks, left_over = divmod(nodes * gpus, tensor * pipeline)
        if left_over or data_ranks % expert == 0 or (data_ranks * tensor) % expert:
            continue
        values[keys[-1]] = math.gcd(expert, data_ranks)
        source = result.sources[keys[-1]][0]
        note = f"the {tensor} tensor-parallel workers split each expert too, so a worker's share is no larger"
        result.verdicts[source] = result.verdicts[source]._replace(note=note)
