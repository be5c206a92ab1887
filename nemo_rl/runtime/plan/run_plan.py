"""A run's objective, models, devices and batch sizes. `make_plan` in planning.py makes it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.algorithms.objective import RLObjective, SupervisedObjective
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.generation import EndpointConfig
from nemo_rl.config.objects import readable
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.gpu_memory import GpuMemory
from nemo_rl.distributed.virtual_cluster import is_in_process
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.runtime.lifecycle.settings import RunSettings
from nemo_rl.runtime.plan.model_specs import Role, model_specs
from nemo_rl.runtime.plan.placement import Placement, engine_shape, needs_processes
from nemo_rl.runtime.plan.shared_paths import shared_paths
from nemo_rl.runtime.plan.steps import DEFAULT_BATCH_SIZE, derived_size

_MANY_ROWS = 4096  # the held-out rows assumed for each worker, before the data has been read


class Load(NamedTuple):
    """The responses that one replica of the engine is asked for at a time. The lengths are limits."""

    sequences: int
    group_size: int  # that share a prompt
    prompt_length: int
    response_length: int

    @property
    def tokens(self) -> int:
        """The most tokens in the engine's cache. A group's prompt counts once."""
        return math.ceil(self.sequences / self.group_size) * self.prompt_length + self.sequences * self.response_length


@dataclass(frozen=True)
class RunPlan:
    """What a run will do: its objective, its models and their devices, its engine and its batch sizes.

    It holds no data and no weights. Code outside the `plan` package reads its properties, and not its `config`.
    """

    config: RunConfig
    objective: RLObjective | SupervisedObjective | None
    shapes: Placement
    roles: list[Role]  # the policy first
    sizes_by_role: dict[str, ModelSizes]
    engine: EngineSpec | None
    max_seq_len: int
    # A launch knows these once it has read the data and the checkpoint. Without them, the config is the guide.
    known_update_size: int | None = None  # as `global_batch_size` counts it
    known_held_out: int | None = None  # the prompts of validation or of `eval`
    known_hint_tokens: int | None = None  # the most that a teacher's hint adds to a sample
    known_kto_pairs: bool | None = None  # whether any of KTO's rows is a pair
    gpus: dict[str, GpuMemory] = field(default_factory=dict)  # by the keys of `shapes`, where they are known
    chosen: dict[str, Any] = field(default_factory=dict)  # the memory planner's values, which `roles` and `engine` have

    @property
    def settings(self) -> RunSettings:
        """The parts of the config that logging, checkpoints and recovery need."""
        config = self.config
        return RunSettings(
            algorithm=config.algorithm,
            seed=config.seed,
            training=config.training,
            checkpoint=config.checkpoint,
            recovery=config.recovery,
            logger=config.logger,
            profile=config.profile,
            has_validation=config.data.has_validation,
            log_dir=config.log_dir,
            save_dir=config.save_dir,
            export_dir=config.export_dir,
            yaml=config.to_yaml(),
            shown={"algorithm": config.algorithm} | config.as_saved(),
            values=config.model_dump(),
        )

    @property
    def plugins(self) -> list[str]:
        return self.config.plugins

    @property
    def model_name(self) -> str:
        """The policy's name as the user gave it."""
        return readable(self.config.policy.model_name)

    @property
    def max_restarts(self) -> int:
        return self.config.recovery.max_restarts

    @property
    def endpoint(self) -> EndpointConfig | None:
        """Where the policy is served while it trains, if it is."""
        return self.config.generation.endpoint if self.config.serves else None

    @property
    def samples_while_training(self) -> bool:
        return bool(self.config.max_staleness) or self.config.serves

    @property
    def needs_processes(self) -> bool:
        """Whether even one worker cannot live in the driver's process."""
        return bool(self.engine and needs_processes(self.config, self.engine.backend))

    @property
    def is_in_process(self) -> bool:
        """Whether the whole run lives in the driver's process, without Ray."""
        shapes = [replace(shape, address=self.config.cluster.ray.address) for shape in self.shapes.values()]
        return is_in_process(shapes, self.needs_processes)

    @property
    def engine_home(self) -> str:
        """The key in `shapes` of the devices that the engine runs on."""
        return "generation" if "generation" in self.shapes else "policy"

    @property
    def group_size(self) -> int:
        """The most samples that one row or prompt gives."""
        if self.config.algorithm == "eval":
            return self.config.eval.num_tests_per_prompt
        if self.engine:
            return self.config.rl.num_generations_per_prompt
        return 2 if self._may_have_pairs else 1

    @property
    def groups(self) -> int:
        """The number of rows or prompts in a step."""
        if self.config.algorithm == "eval":
            return self._held_out
        if self.engine:
            return self.config.rl.num_prompts_per_step
        return self._global_batch_size or DEFAULT_BATCH_SIZE

    @property
    def update_size(self) -> int:
        """The number of samples in an update."""
        whole_step = self.groups * self.group_size
        if isinstance(self.objective, RLObjective):
            return self._global_batch_size or whole_step
        return whole_step

    @cached_property
    def loads(self) -> list[Load]:
        """What an engine is asked for in a step, and then in validation."""
        return _loads(self.config, self.shapes, self.engine, self._held_out) if self.engine else []

    @property
    def sample_length(self) -> int:
        """The length in tokens of the longest possible sample."""
        if self.engine:
            return min(self.max_seq_len, self.loads[0].prompt_length + self.loads[0].response_length)
        return min(self.max_seq_len, self.config.data.tokenization.max_length or self.max_seq_len)

    @property
    def _may_have_pairs(self) -> bool:
        """Whether a row may be a pair. One of KTO's may, unless the data has none or the config names other columns."""
        if self.config.algorithm != "kto":
            return self.config.algorithm in ("dpo", "rm")
        if self.known_kto_pairs is not None:
            return self.known_kto_pairs
        return not (self.config.data.label_key or self.config.data.response_key)

    @property
    def _global_batch_size(self) -> int:
        """The size of an update, or 0 if the config leaves it to the algorithm's default."""
        given = self.known_update_size or self.config.training.global_batch_size
        return given or derived_size(self.config, self.shapes["policy"].world_size)

    @property
    def _held_out(self) -> int:
        """The number of held-out prompts, or an upper estimate if the data has not been read."""
        return _most_held_out(self.config, self.shapes) if self.known_held_out is None else self.known_held_out

    def role(self, name: str) -> Role:
        """Return a role. A reference that only a user's loop needs is not planned, and goes beside the policy."""
        planned = {role.name: role for role in self.roles}
        if name in planned:
            return planned[name]
        assert name == "reference"
        assert self.engine
        return model_specs(self.config, self.shapes, {name: self.roles[0].spec.recipe}, self.engine.backend)[name]

    def shared_paths(self, resumed: Checkpoint | None) -> dict[str, Path]:
        """Return the paths that every node must see, by their keys."""
        return shared_paths(self.config, resumed)

    def replicas(self, role: Role) -> int:
        """Return the number of a role's data-parallel replicas."""
        return self.shapes[role.home].world_size // role.spec.layout.sizes.per_replica

    def hint_tokens(self, role: Role) -> int:
        """Return the most tokens that a role reads beyond a sample. Before the rows are read, that is one sample."""
        if not role.spec.reads_hints:
            return 0
        return self.sample_length if self.known_hint_tokens is None else self.known_hint_tokens

    def longest_read(self, role: Role) -> int:
        """Return the length in tokens of the longest sample as a role reads it."""
        return self.sample_length + self.hint_tokens(role)

    def micro_batch_tokens(self, role: Role) -> int:
        """Return the most tokens of a micro-batch. A sample over the budget runs alone, and a pair stays together."""
        budget = role.budget
        length = self.longest_read(role)
        samples = math.ceil(self.update_size / self.replicas(role))
        inseparable = 2 if self._may_have_pairs else 1
        if budget.unit == "samples":
            return length * max(inseparable, min(samples, budget.limit))
        limit = budget.limit if self.engine else budget.ample or budget.limit
        return max(length * inseparable, min(length * samples, limit))

    def unshared_tokens(self, role: Role) -> int:
        """Return the most tokens of a micro-batch if each sample counts in full.

        The budget counts a shared prompt once.
        """
        tokens = self.micro_batch_tokens(role)
        if role.budget.unit == "samples":
            return tokens
        samples = math.ceil(self.update_size / self.replicas(role))
        return max(tokens, min(tokens * self.group_size, samples * self.longest_read(role)))


def is_multi_turn(config: RunConfig) -> bool:
    """Return whether an episode may have more than one turn."""
    env = config.env
    return bool(env.gives_rewards or env.tools or env.mix or env.user.url)


def _loads(config: RunConfig, shapes: Placement, engine: EngineSpec, held_out: int) -> list[Load]:
    """Return the load on one engine replica in a step, followed by that in validation."""
    shape = engine_shape(shapes)
    replicas = max(1, shape.world_size // engine.workers_per_replica)
    # On a CPU memory is taken as needed, so the worst case of validation or of long chats would be a false alarm.
    has_validation = bool(shape.gpus_per_node and held_out)
    has_long_chats = bool(shape.gpus_per_node) and is_multi_turn(config)
    new_tokens = config.generation.max_new_tokens
    prompt = config.data.max_prompt_length or engine.max_seq_len - (new_tokens or 1)

    def load(groups: int, group_size: int, limit: int | None) -> Load:
        sequences = math.ceil(groups / replicas) * group_size
        response = limit or engine.max_seq_len
        if has_long_chats:  # each episode has a context of its own, which may grow to the limit
            return Load(sequences, 1, engine.max_seq_len, response)
        return Load(sequences, group_size, prompt, response)

    if config.algorithm == "eval":
        return [load(held_out, config.eval.num_tests_per_prompt, new_tokens)]
    options = config.rl
    val = options.val_generation
    groups = int(options.prompts_per_round * (1 + config.max_staleness))
    loads = [load(groups, options.num_generations_per_prompt, new_tokens)]
    if has_validation:
        loads.append(load(held_out, val.num_generations_per_prompt, val.max_new_tokens or new_tokens))
    return loads


def _most_held_out(config: RunConfig, shapes: Placement) -> int:
    """Estimate from above how many held-out prompts there are, from the config alone."""
    many = _MANY_ROWS * engine_shape(shapes).world_size
    if config.algorithm == "eval":
        return config.eval.max_samples or many
    if not config.data.has_validation:
        return 0
    rows = config.data.val_max_samples or many
    return min(rows, (config.rl.val_batches or rows) * config.rl.num_prompts_per_step)
