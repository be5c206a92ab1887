"""The refusals of a plan that hold whatever its models are. The importer makes them where it has no model's config."""

from nemo_rl.config.parallel import Layout, MegatronConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.models.generation.layout import check_replica_workers
from nemo_rl.models.generation.sglang import settings as sglang
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.models.policy.layout import check_division
from nemo_rl.models.policy.megatron import settings as megatron
from nemo_rl.runtime.plan.critic_and_teacher import check_shared_megatron
from nemo_rl.runtime.plan.placement import engine_shape
from nemo_rl.runtime.plan.planning import place_on_any_machine
from nemo_rl.runtime.plan.sampling import check_length_limits, require_below


def check_options(config: RunConfig) -> None:
    """Check the limits on length, and the settings that go to Megatron or to an engine."""
    options = config.training
    max_seq_len = config.policy.max_seq_len
    if config.generates and max_seq_len:
        check_length_limits(config, max_seq_len)
    if isinstance(options, RLConfig) and max_seq_len:
        key = f"{config.algorithm}.val_generation.max_new_tokens"
        require_below(key, options.val_generation.max_new_tokens, max_seq_len)

    for section, layout in _trained_layouts(config).items():
        if isinstance(layout, MegatronConfig):
            megatron.check_names(layout, f"{section}.megatron_cfg")
    if config.algorithm == "ppo":
        check_shared_megatron(config)

    engine = _engine_on_gpus(config)
    if engine == "vllm":
        vllm.check_arguments(config.generation.vllm_cfg)
    elif engine == "sglang":
        sglang.check_arguments(config.generation.sglang_cfg)


def check_workers(config: RunConfig) -> None:
    """Place the roles, and check that each one's parallel sizes divide its workers."""
    shapes = place_on_any_machine(config, with_gpus=config.cluster.gpus_per_node != 0)
    for section, layout in _trained_layouts(config).items():
        shape = shapes.get(section.removeprefix("ppo."), shapes["policy"])
        check_division(layout, shape.world_size, f"{section}.{layout.backend}_cfg")
    if engine := _engine_on_gpus(config):
        check_replica_workers(config.generation, engine, engine_shape(shapes).world_size)


def _trained_layouts(config: RunConfig) -> dict[str, Layout]:
    """Return the layout of each trained model, by its section."""
    if config.algorithm == "eval":
        return {}
    if config.algorithm == "ppo":
        return {"policy": config.policy.layout, "ppo.critic": config.ppo.critic.layout}
    return {"policy": config.policy.layout}


def _engine_on_gpus(config: RunConfig) -> str | None:
    """Return `vllm` or `sglang` if the run starts that engine, on a machine that has it."""
    backend = config.generation.backend
    if not config.generates or config.generation.urls:
        return None
    if backend == "auto" and config.cluster.gpus_per_node != 0:
        return "vllm"
    return backend if backend in ("vllm", "sglang") else None
