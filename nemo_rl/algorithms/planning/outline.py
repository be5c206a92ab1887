"""A run's roles, devices and batches, without its data, its weights or its machine."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch

from nemo_rl.algorithms.preflight.cast import Role, cast, recipes_for
from nemo_rl.algorithms.preflight.model import max_seq_len
from nemo_rl.algorithms.preflight.placement import Placement, needs_processes, place, policy_shape
from nemo_rl.algorithms.preflight.sampling import choose_engine, require_below
from nemo_rl.algorithms.preflight.steps import DEFAULT_BATCH_SIZE, check_updates, derived_size
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.virtual_cluster import is_in_process
from nemo_rl.models.anatomy import Anatomy
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.layout import check_replicas
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.origin import pin
from nemo_rl.models.policy.layout import check_sizes
from nemo_rl.models.recipe import Recipe

_ELSEWHERE = "elsewhere:1"  # with an address, a shape is not held against this machine


@dataclass(frozen=True)
class Outline:
    config: RunConfig
    shapes: Placement
    roles: list[Role]  # the policy first
    anatomies: dict[str, Anatomy]  # by role
    engine: EngineSpec | None
    prompt_length: int  # this and the next at most
    sample_length: int
    groups: int  # in a step
    group_size: int
    update_size: int  # in samples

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
        outline = self(config, place(elsewhere, policy_shape(elsewhere)), self._pin(config.policy.model_name))
        for role in outline.roles:
            check_sizes(
                role.spec, outline.shapes[role.home].world_size, "ppo.critic" if role.name == "critic" else "policy"
            )
        if isinstance(config.training, RLConfig):
            check_updates(config, outline.update_size)
        if outline.engine:
            check_replicas(outline.engine, outline.shapes[outline.engine_home].world_size)
        return outline

    def __call__(self, config: RunConfig, shapes: Placement, model: str) -> Outline:
        """`model` is the policy's pinned name."""
        policy = config.policy
        head: Literal["tokens", "scalar"] = "scalar" if config.algorithm == "rm" else "tokens"
        recipe = Recipe(model, head=head, lora=policy.lora, overrides=policy.hf_config_overrides)
        length = max_seq_len(config, recipe.config().get_text_config())
        if not config.samples:
            engine, size = None, 1 if config.algorithm == "sft" else 2
            groups = _update_size(config, shapes) or DEFAULT_BATCH_SIZE
            prompt = length = min(length, config.data.tokenization.max_length or length)
            update = groups * size
        else:
            engine, new = choose_engine(config, recipe, length, shapes), config.generation.max_new_tokens
            require_below("generation.max_new_tokens", new, length)
            prompt = config.data.max_prompt_length or length - (new or 1)
            length = min(length, prompt + (new or length))
            groups, size, update = _sampled_step(config, shapes)
        roles = cast(config, shapes, recipes_for(config, recipe, self._pin), engine.backend if engine else None)
        anatomies = {name: self._anatomy(role.spec.recipe) for name, role in roles.items()}
        return Outline(config, shapes, list(roles.values()), anatomies, engine, prompt, length, groups, size, update)

    def _pin(self, name: str, key: str = "policy.model_name") -> str:
        if name not in self._pinned:
            self._pinned[name] = pin(name, key)
        return self._pinned[name]

    def _anatomy(self, recipe: Recipe) -> Anatomy:
        key = json.dumps(asdict(recipe), default=repr)
        if key not in self._anatomies:
            model = skeleton(recipe.config())
            self._anatomies[key] = Anatomy.of(model, Lora(recipe, model) if recipe.lora.rank else None)
        return self._anatomies[key]


def _sampled_step(config: RunConfig, shapes: Placement) -> tuple[int, int, int]:
    """Its groups, the size of each, and the size of an update."""
    if config.algorithm == "eval":  # it may have any number of rows
        groups = config.eval.max_samples or config.generation.max_num_seqs * shapes["policy"].world_size
        return groups, config.eval.num_tests_per_prompt, groups * config.eval.num_tests_per_prompt
    groups, size = config.rl.num_prompts_per_step, config.rl.num_generations_per_prompt
    return groups, size, _update_size(config, shapes) or groups * size


def _update_size(config: RunConfig, shapes: Placement) -> int:
    return config.training.global_batch_size or derived_size(config, shapes["policy"].world_size)


def _on_one_node(config: RunConfig) -> RunConfig:
    return config.model_copy(update={"cluster": config.cluster.model_copy(update={"num_nodes": 1})})
