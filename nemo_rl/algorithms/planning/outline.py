"""A run's roles, devices and batches, without its data, its weights or its machine."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from nemo_rl.algorithms.preflight.cast import Role, cast, recipes_for
from nemo_rl.algorithms.preflight.model import max_seq_len
from nemo_rl.algorithms.preflight.placement import Placement, needs_processes, place, policy_shape
from nemo_rl.algorithms.preflight.sampling import choose_engine, require_below
from nemo_rl.algorithms.preflight.steps import DEFAULT_BATCH_SIZE, check_updates, derived_size
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.gpu_memory import GpuMemory
from nemo_rl.distributed.virtual_cluster import is_in_process
from nemo_rl.models.anatomy import Anatomy
from nemo_rl.models.copies import pin_model
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.layout import check_replicas
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.layout import check_sizes
from nemo_rl.models.recipe import Recipe

_ELSEWHERE = "elsewhere:1"  # with an address, a shape is not held against this machine
_MANY_ROWS = 4096  # for each worker, where the data has not been read


class Load(NamedTuple):
    """The responses that one replica of the engine is asked for at a time. The lengths are limits."""

    sequences: int
    group_size: int  # that share a prompt
    prompt_length: int
    response_length: int

    @property
    def tokens(self) -> int:
        return math.ceil(self.sequences / self.group_size) * self.prompt_length + self.sequences * self.response_length


@dataclass(frozen=True)
class Outline:
    config: RunConfig
    shapes: Placement
    roles: list[Role]  # the policy first
    anatomies: dict[str, Anatomy]  # by role
    engine: EngineSpec | None
    loads: list[Load]  # a step's first, and then validation's
    sample_length: int  # at most
    groups: int  # in a step
    group_size: int
    update_size: int  # in samples
    gpus: dict[str, GpuMemory] = field(default_factory=dict)  # by the keys of `shapes`, where they are known
    chosen: dict[str, Any] = field(default_factory=dict)  # the planner's values, which `roles` and `engine` have

    @property
    def engine_home(self) -> str:
        return "generation" if "generation" in self.shapes else "policy"

    @property
    def is_in_process(self) -> bool:
        shapes = [replace(shape, address=self.config.cluster.ray.address) for shape in self.shapes.values()]
        return is_in_process(shapes, bool(self.engine and needs_processes(self.config, self.engine.backend)))

    def replicas(self, role: Role) -> int:
        return self.shapes[role.home].world_size // role.spec.layout.sizes.per_replica

    def micro_batch_tokens(self, role: Role) -> int:
        """At most. A sample that is over the budget runs alone, and a pair stays together."""
        budget, length, samples = role.budget, self.sample_length, -(-self.update_size // self.replicas(role))
        together = self.group_size if self.config.algorithm in ("dpo", "rm") else 1
        if budget.unit == "samples":
            return length * max(together, min(samples, budget.limit))
        limit = budget.limit if self.engine else budget.ample or budget.limit
        return max(length * together, min(length * samples, limit))

    def unshared_tokens(self, role: Role) -> int:
        """The most tokens of a micro-batch if each sample counts in full. The budget counts a group's prompt once."""
        tokens = self.micro_batch_tokens(role)
        if role.budget.unit == "samples":
            return tokens
        samples = math.ceil(self.update_size / self.replicas(role))
        return max(tokens, min(tokens * self.group_size, samples * self.sample_length))


class Outliner:
    """It remembers the models that it has read, because proposals try many configs."""

    def __init__(self) -> None:
        self._pinned: dict[str, str] = {}
        self._anatomies: dict[str, Anatomy] = {}

    def on_any_machine(self, config: RunConfig, with_gpus: bool) -> Outline:
        cluster = config.cluster
        changes: dict[str, object] = {"ray": cluster.ray.model_copy(update={"address": _ELSEWHERE})}
        if with_gpus and cluster.gpus_per_node is None and not torch.cuda.device_count():
            changes["gpus_per_node"] = cluster.workers_per_node or 1
        elif cluster.gpus_per_node is None and not cluster.ray.address:
            changes["gpus_per_node"] = policy_shape(_on_one_node(config)).gpus_per_node
        elsewhere = config.model_copy(update={"cluster": cluster.model_copy(update=changes)})
        outline = self._from_config(
            config, place(elsewhere, policy_shape(elsewhere)), self._pin(config.policy.model_name)
        )
        for role in outline.roles:
            check_sizes(
                role.spec, outline.shapes[role.home].world_size, "ppo.critic" if role.name == "critic" else "policy"
            )
        if isinstance(config.training, RLConfig):
            check_updates(config, outline.update_size)
        if outline.engine:
            check_replicas(outline.engine, outline.shapes[outline.engine_home].world_size)
        return outline

    def of_run(
        self,
        config: RunConfig,
        shapes: Placement,
        roles: list[Role],
        engine: EngineSpec | None,
        *,
        max_seq_len: int,
        update_size: int | None = None,
        held_out: int | None = None,
    ) -> Outline:
        """Outline a run whose roles and engine are known.

        A launch also knows `update_size`, as `global_batch_size` counts it, and the `held_out` prompts of validation or
        `eval`. Without them, the config gives the first and a limit of the second.
        """
        anatomies = {role.name: self._anatomy(role.spec.recipe) for role in roles}
        if not engine:
            size = 1 if config.algorithm == "sft" else 2
            groups = update_size or _update_size(config, shapes) or DEFAULT_BATCH_SIZE
            length = min(max_seq_len, config.data.tokenization.max_length or max_seq_len)
            return Outline(config, shapes, roles, anatomies, None, [], length, groups, size, groups * size)

        if held_out is None:
            held_out = _most_held_out(config, shapes)
        if config.algorithm == "eval":
            groups, size = held_out, config.eval.num_tests_per_prompt
            update_size = groups * size
        else:
            groups, size = config.rl.num_prompts_per_step, config.rl.num_generations_per_prompt
            update_size = update_size or _update_size(config, shapes) or groups * size
        loads = _loads(config, shapes, engine, held_out)
        length = min(max_seq_len, loads[0].prompt_length + loads[0].response_length)
        return Outline(config, shapes, roles, anatomies, engine, loads, length, groups, size, update_size)

    def _from_config(self, config: RunConfig, shapes: Placement, model: str) -> Outline:
        """`model` is the policy's pinned name."""
        policy = config.policy
        head: Literal["tokens", "scalar"] = "scalar" if config.algorithm == "rm" else "tokens"
        recipe = Recipe(model, head=head, lora=policy.lora, overrides=policy.hf_config_overrides)
        length = max_seq_len(config, recipe.config().get_text_config())
        engine = None
        if config.samples:
            engine = choose_engine(config, recipe, length, shapes)
            require_below("generation.max_new_tokens", config.generation.max_new_tokens, length)
        roles = cast(config, shapes, recipes_for(config, recipe, self._pin), engine.backend if engine else None)
        return self.of_run(config, shapes, list(roles.values()), engine, max_seq_len=length)

    def _pin(self, name: str, key: str = "policy.model_name") -> str:
        if name not in self._pinned:
            self._pinned[name] = pin_model(name, key)
        return self._pinned[name]

    def _anatomy(self, recipe: Recipe) -> Anatomy:
        key = json.dumps(asdict(recipe), default=repr)
        if key not in self._anatomies:
            model = skeleton(recipe.config())
            self._anatomies[key] = Anatomy.of(model, Lora(recipe, model) if recipe.lora.rank else None)
        return self._anatomies[key]


def _loads(config: RunConfig, shapes: Placement, engine: EngineSpec, held_out: int) -> list[Load]:
    shape, env = shapes.get("generation", shapes["policy"]), config.env
    replicas = max(1, shape.world_size // engine.workers_per_replica)
    # A CPU's memory grows by need, and the worst case of these two would only give false alarms there.
    validates = bool(shape.gpus_per_node and held_out)
    has_turns = bool(shape.gpus_per_node and (env.gives_rewards or env.tools or env.mix or env.user.url))
    new_tokens = config.generation.max_new_tokens
    prompt = config.data.max_prompt_length or engine.max_seq_len - (new_tokens or 1)

    def load(groups: int, group_size: int, limit: int | None) -> Load:
        sequences = math.ceil(groups / replicas) * group_size
        response = limit or engine.max_seq_len
        if has_turns:  # each episode has a context of its own, which may grow to the limit
            return Load(sequences, 1, engine.max_seq_len, response)
        return Load(sequences, group_size, prompt, response)

    if config.algorithm == "eval":
        return [load(held_out, config.eval.num_tests_per_prompt, new_tokens)]
    options, val = config.rl, config.rl.val_generation
    groups = options.prompts_per_round * (1 + config.max_staleness)
    loads = [load(groups, options.num_generations_per_prompt, new_tokens)]
    if validates:
        loads.append(load(held_out, val.num_generations_per_prompt, val.max_new_tokens or new_tokens))
    return loads


def _most_held_out(config: RunConfig, shapes: Placement) -> int:
    many = _MANY_ROWS * shapes.get("generation", shapes["policy"]).world_size
    if config.algorithm == "eval":
        return config.eval.max_samples or many
    if not config.data.validates:
        return 0
    rows = config.data.val_max_samples or many
    return min(rows, (config.rl.val_batches or rows) * config.rl.num_prompts_per_step)


def _update_size(config: RunConfig, shapes: Placement) -> int:
    return config.training.global_batch_size or derived_size(config, shapes["policy"].world_size)


def _on_one_node(config: RunConfig) -> RunConfig:
    return config.model_copy(update={"cluster": config.cluster.model_copy(update={"num_nodes": 1})})
