"""Options that mean nothing in this run, or less than they seem to."""

import logging
from operator import attrgetter

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.logger import TRACKERS
from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import changed_keys
from nemo_rl.config.section import is_custom
from nemo_rl.config.training import UpdateConfig
from nemo_rl.distributed.ray_node import has_dashboard
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slurm_job import Job
from nemo_rl.distributed.virtual_cluster import is_in_process
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.runtime.plan.idle_methods import Idle, idle_in_env
from nemo_rl.runtime.plan.placement import Placement, holds_a_reference, needs_processes, place

log = logging.getLogger("nemo_rl")

_OF_A_PAIR = ["chosen_key", "rejected_key"]
_COLUMNS = {"sft": ["response_key", "text_key"], "dpo": _OF_A_PAIR, "rm": _OF_A_PAIR}
_IN_EVALUATION = ("max_tokens_per_micro_batch", "hf_config_overrides", "offload")
_USUALLY_OFF = (".gradient_checkpointing", ".offload.optimizer", ".offload.activations")
_WITHOUT_RAY = (
    "one worker runs in this process, without Ray",
    ["cluster.ray", "cluster.network", "recovery", "profile.ray_timeline"],
)
_AT_RAYS_START = ("ray.object_store_memory", "ray.dashboard_port", "network.port_range")


def give_notices(config: RunConfig, shape: ClusterShape, *more: tuple[str, list[str]]) -> None:
    """One for each idle key or section that is not at its default."""
    changed = [key for key in changed_keys(config) if not _has_its_usual_value(config, key)]
    shapes = list(place(config, shape).values())
    if job := Job.at(shape.address):
        _warn_of_waste(job, shapes)
    for reason, names in [*_idle(config), *_idle_in_placement(config, shape), *more, *_idle_in_cluster(config, shapes)]:
        for name in names:
            if within := [key for key in changed if f"{key}.".startswith(f"{name}.")]:
                log.warning("%s has no effect: %s.", name, reason)
                changed = [key for key in changed if key not in within]


def _has_its_usual_value(config: RunConfig, key: str) -> bool:
    """Whether one of the memory planner's options is set to what null means wherever the planner has no say."""
    value = attrgetter(key)(config)
    section, _, name = key.partition(".")
    if section == "generation":
        return value == attrgetter(name)(GenerationConfig().with_usual_values())
    return value is False and key.endswith(_USUALLY_OFF)


def idle_in_sampling(config: RunConfig, engine: EngineSpec, shapes: Placement) -> Idle:
    options = config.generation
    yield f"the engine is {engine.backend}", [f"generation.{n}_cfg" for n in ("vllm", "sglang") if n != engine.backend]
    yield "no engine searches beams", _under("generation", "length_penalty", "early_stopping")
    if engine.backend != "builtin" or not shapes.get("generation", shapes["policy"]).gpus_per_node:
        yield "it is for the built-in engine on a GPU", ["generation.cuda_graphs"]
    yield "no engine pads", ["generation.pad_token_id"]
    if not is_custom(options.backend):
        yield "the engine is not your own", ["generation.backend_kwargs"]
    if options.model_name != config.policy.model_name:
        yield "the engines sample from the policy", ["generation.model_name"]
    if "generation" in shapes:
        yield "no other role uses the engines' devices", ["generation.offload"]
    if not config.serves:
        reason = "eval serves nothing" if options.endpoint.enabled else "generation.endpoint.enabled is false"
        yield reason, ["generation.endpoint"]
    if is_in_process(list(shapes.values()), needs_processes(config, engine.backend)):
        yield _WITHOUT_RAY


def _idle(config: RunConfig) -> Idle:
    own = config.algorithm
    yield f"this run is {own}", [name for name in ALGORITHMS if name != own]
    columns = {"answer_key", *_COLUMNS["sft"], *_OF_A_PAIR} - set(_COLUMNS.get(own, ["answer_key"]))
    yield f"{own} does not read such a column", _under("data", *sorted(columns))
    yield "rows are tokenised before the first step", _under("data", "prefetch_factor", "pin_memory")
    yield "samples are packed", ["data.tokenization.padding_side"]
    if not config.samples:
        sampling = [name for name in type(config.generation).model_fields if name != "eos_token_id"]
        yield f"{own} samples nothing", _under("generation", *sampling)
        yield f"data.tokenization limits the rows of {own}", _under("data", "max_prompt_length", "overlong_prompts")
    else:
        yield "data.max_prompt_length and data.overlong_prompts limit prompts", ["data.tokenization"]
        yield from _under_each(own, idle_in_env(config.env))
    for key in ("dataset_class", "sampler"):
        if not getattr(config.data, key):
            yield f"data.{key} is not set", [f"data.{key.removesuffix('_class')}_kwargs"]
    yield from _idle_in_logging(config)
    yield from _idle_in_evaluation(config) if own == "eval" else _idle_in_training(config)


def _idle_in_logging(config: RunConfig) -> Idle:
    logger = config.logger
    for name in (name for name in TRACKERS if name not in logger.trackers):
        yield f"logger.{name}.enabled is false", [f"logger.{name}"]
    if not logger.trackers:
        yield "no tracker is enabled", _under("logger", "num_samples", "sample_period", "tracker_timeout")
    if not config.samples:
        yield f"{config.algorithm} samples nothing", _under("logger", "num_samples", "sample_period")
    if not logger.file:
        yield "logger.file is false", _under("logger", "log_file", "format")
    if config.algorithm == "eval":
        yield "eval trains nothing", ["profile", *_under("logger", "peak_tflops", "sample_period")]
    if not config.profile.steps:
        yield "profile.steps is empty", ["profile"]
    if not (config.profile.tool or config.profile.memory):
        yield "no worker records anything", ["profile.ranks"]


def _idle_in_training(config: RunConfig) -> Idle:
    own, options = config.algorithm, config.training
    if config.data.sampler:
        yield "data.sampler orders the rows", ["data.shuffle"]
    if not config.policy.lora.rank:
        yield "policy.lora.rank is 0", ["policy.lora"]
    if not config.data.validates:
        keys = [*_under(own, "val_period", "val_batches", "val_generation"), "data.val_max_samples"]
        yield "there is no validation data (data.val_dataset_name or data.val_fraction)", keys
    yield from _idle_in_schedule(own, options)
    yield "each shard is read to the device that holds it", ["checkpoint.map_location"]
    if not config.checkpoint.save_best:
        yield "checkpoint.save_best is false", _under("checkpoint", "best_metric", "best_mode")
    if not config.checkpoint.export_freq:
        yield "checkpoint.export_freq is not set", ["checkpoint.export_dir"]
    if own == "dpo" and not config.dpo.sft_loss_weight:
        yield "dpo.sft_loss_weight is 0, so it changes only the logged sft_loss", ["dpo.sft_average_log_probs"]
    if isinstance(options, RLConfig) and not options.val_generation.temperature:
        yield "its temperature is 0", _under(f"{own}.val_generation", "top_k", "top_p")
    if isinstance(options, RLConfig) and not options.corrects_for_the_sampler:
        yield "the sampler is not corrected for", _under(f"{own}.importance_sampling", "mode", "max", "min")
    if isinstance(options, RLConfig) and config.generation.reshaping:
        yield "train/logprob_error is not logged", [f"{own}.max_logprob_error"]
    if own in ("grpo", "distill"):
        yield (
            f"{'GRPO' if own == 'grpo' else own} has no critic",
            _under(own, "value_learning_rate", "value_clip_ratio"),
        )
    if own == "ppo":
        yield from _idle_in_schedule("ppo.critic", config.ppo.critic)
        if not config.ppo.critic.lora.rank:
            yield "ppo.critic.lora.rank is 0", ["ppo.critic.lora"]
    if own == "distill" and not config.distill.env.has_a_reward:
        yield "distill.env has no reward", _under("distill.shaping", "zero_truncated", "min", "max", "scale", "shift")


def _idle_in_placement(config: RunConfig, shape: ClusterShape) -> Idle:
    own, critic = config.algorithm, config.ppo.critic
    if own == "eval":
        if not shape.gpus_per_node:
            yield "the workers are CPUs", ["policy.offload"]
        if not config.env.reward_model:
            yield "the reward is no model", ["policy.offload.reward_model"]
        return
    yield from _under_each("policy", config.policy.idle_keys(shape.world_size, shape.device.type))
    if own == "ppo":
        theirs = place(config, shape).get("critic", shape)
        yield from _under_each("ppo.critic", critic.idle_keys(theirs.world_size, theirs.device.type))
        if critic.cluster.is_set:
            yield "no other role uses its devices", ["ppo.critic.offload.parameters"]
    if own != "distill" or config.distill.teacher.cluster.is_set:
        yield "no teacher shares the policy's devices", ["policy.offload.teacher"]
    if not config.samples:
        yield "no other role uses the devices", _under("policy.offload", "parameters", "reference", "reward_model")
        return
    if not holds_a_reference(config):
        yield "this run holds no weights for a reference", ["policy.offload.reference", f"{own}.reference"]
    if config.rl.reference.cluster.is_set:
        yield "no other role uses its devices", ["policy.offload.reference"]
    if not config.env.reward_model:
        yield "the reward is no model", ["policy.offload.reward_model"]
    if config.env.cluster.is_set:
        yield "no other role uses its devices", ["policy.offload.reward_model"]


def _idle_in_cluster(config: RunConfig, shapes: list[ClusterShape]) -> Idle:
    if not config.samples and is_in_process(shapes[:1], needs_processes=False):
        yield _WITHOUT_RAY
    if not any(shape.gpus_per_node for shape in shapes):
        yield "the workers are CPUs", ["cluster.resources.gpu_memory_fraction"]
    if job := Job.at(shapes[0].address):
        late = [key for key in _AT_RAYS_START if attrgetter(key)(config.cluster) != attrgetter(key)(job.options)]
        yield "the job's Ray has started, with the keys on the sbatch line alone", _under("cluster", *late)
    elif shapes[0].address:
        yield "this run joins a Ray cluster that has started already", _under("cluster", *_AT_RAYS_START)
    if config.cluster.ray.dashboard_port and not has_dashboard():
        yield "Ray's dashboard needs the package ray[default]", ["cluster.ray.dashboard_port"]


def _warn_of_waste(job: Job, shapes: list[ClusterShape]) -> None:
    if (gpus := sum(shape.num_nodes * shape.gpus_per_node for shape in shapes)) < job.num_nodes * job.gpus:
        log.warning("This run uses %d of the job's %d GPUs.", gpus, job.num_nodes * job.gpus)
    elif (nodes := sum(shape.num_nodes for shape in shapes)) < job.num_nodes:
        log.warning("This run uses %d of the job's %d nodes.", nodes, job.num_nodes)


def _under_each(section: str, idle: Idle) -> Idle:
    return ((reason, _under(section, *names)) for reason, names in idle)


def _idle_in_schedule(section: str, options: UpdateConfig) -> Idle:
    if options.lr_schedule == "constant" and not options.warmup_ratio:
        yield f"{section}.lr_schedule is constant", [f"{section}.lr_total_steps"]
    if options.lr_schedule == "constant":
        yield f"{section}.lr_schedule is constant", [f"{section}.min_lr_ratio"]
    if options.lr_schedule != "cosine":
        yield f"{section}.lr_schedule is not cosine", [f"{section}.lr_cycles"]
    if not (options.warmup_steps or options.warmup_ratio):
        yield "there is no warm-up", [f"{section}.warmup_start_ratio"]


def _idle_in_evaluation(config: RunConfig) -> Idle:
    order = _under("data", "shuffle", "sampler", "drop_last", "dataset_weights", "dataset_cfg.max_samples")
    training = [name for name in ModelConfig.model_fields if name not in _IN_EVALUATION]
    training += _under("offload", "optimizer", "activations", "reference", "teacher")
    yield "eval trains nothing", ["checkpoint", "recovery.node_wait_seconds", *_under("policy", *training), *order]
    yield "eval.max_samples limits the rows", ["data.val_max_samples"]
    if config.eval.dataset_name:
        sources = ("dataset_name", "dataset_key", "val_dataset_name", "val_dataset_key", "val_fraction")
        yield "eval.dataset_name names the rows", _under("data", *sources)
    elif config.data.validates:
        yield "the data section names the validation rows", ["eval.dataset_key"]
    if not config.generation.temperature:
        yield "generation.temperature is 0", _under("generation", "top_k", "top_p", "min_p")
    if "accuracy" not in config.eval.metrics:
        yield "accuracy is not among eval.metrics", _under("eval", "env", "pass_k")


def _under(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]
