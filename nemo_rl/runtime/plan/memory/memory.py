"""The memory of the fullest device in each phase of a step, if every sample is as long as it may be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_rl.config.cluster import GIB
from nemo_rl.config.parallel import DTensorConfig, MegatronConfig
from nemo_rl.config.rl import RLConfig
from nemo_rl.distributed.allocation import usable_memory
from nemo_rl.models.policy.vocabulary import BLOCK_LOGITS, block_width
from nemo_rl.runtime.plan.memory.engine_memory import EngineMemory, number_bytes
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

USABLE = 0.95  # the allocator's blocks never pack tightly
# For each process: Python with torch and transformers, or a CUDA context with its libraries.
_RUNTIME = {"cpu": 0.85 * GIB, "cuda": 0.9 * GIB}
_NCCL_BUFFERS = 1 * GIB


class Phase(NamedTuple):
    home: str
    name: str
    parts: dict[str, float]  # in bytes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def room(plan: RunPlan, home: str) -> float | None:
    """Return what one device of a role offers, or None for a GPU of unknown size. CPU workers share this machine."""
    if not plan.shapes[home].gpus_per_node:
        workers = sum(shape.workers_per_node for shape in plan.shapes.values() if not shape.gpus_per_node)
        return USABLE * usable_memory() / workers
    if not (gpu := plan.gpus.get(home)):
        return None
    allowed = gpu.total * (plan.config.cluster.resources.gpu_memory_fraction or 1)
    return max(0, min(allowed, gpu.free - (1 - USABLE) * gpu.total))


def phases(plan: RunPlan) -> list[Phase]:
    found = [phase for home in plan.shapes for phase in _phases_at(plan, home)]
    return [phase._replace(parts={name: size for name, size in phase.parts.items() if size}) for phase in found]


def _phases_at(plan: RunPlan, home: str) -> Iterator[Phase]:
    models = [_Model(role, plan) for role in plan.roles if role.home == home]
    engine = plan.engine if home == plan.engine_home else None
    if engine and engine.options.urls:
        engine = None
    runtime = {"runtime": _runtime(plan, home, bool(models), engine.backend if engine else None)}

    def idle(but: "_Model | None") -> dict[str, float]:
        return {"idle models": sum(model.at_rest() for model in models if model is not but)}

    waiting_engine: dict[str, float] = {}
    if engine:
        memory = EngineMemory(plan)
        sleeps = bool(engine.options.offload and models)
        yield Phase(home, "sampling", memory.sampling() | idle(None) | runtime)
        yield Phase(home, "sending weights", memory.receiving(was_asleep=sleeps) | idle(None) | runtime)
        waiting_engine = memory.asleep() if sleeps else memory.sampling()
    for model in models:
        if plan.config.algorithm == "eval" and model.role.name == "policy":
            name, own = "loading the policy", model.state()
        else:
            name = f"{'training' if model.role.spec.optimizer else 'scoring with'} the {model.role.name}"
            own = model.at_work()
        both = {part: own.get(part, 0) + waiting_engine.get(part, 0) for part in own | waiting_engine}
        yield Phase(home, name, both | idle(model) | runtime)


def _runtime(plan: RunPlan, home: str, has_models: bool, engine: str | None) -> float:
    shape = plan.shapes[home]
    processes = int(has_models)
    if engine and not plan.is_in_process:
        processes += 2 if engine == "sglang" else 1  # its server is a process beside the worker
    uses_nccl = shape.gpus_per_node and sum(each.world_size for each in plan.shapes.values()) > 1
    return processes * _RUNTIME[shape.device.type] + (_NCCL_BUFFERS if uses_nccl else 0)


@dataclass(frozen=True)
class _Model:
    role: Role
    plan: RunPlan

    @property
    def _device(self) -> torch.device:
        return self.plan.shapes[self.role.home].device

    def at_rest(self) -> float:
        if self.role.spec.offload.parameters and self._device.type == "cuda":
            return 0
        state = self.state()
        return state["weights"] + state["optimizer"] * (not self._parks_moments)

    def at_work(self) -> dict[str, float]:
        state, passing = self.state(), self._passing()
        if self._parks_moments:  # they are there only once the activations have gone
            return state | passing | {"optimizer": max(0, state["optimizer"] - sum(passing.values()))}
        return state | passing

    @property
    def _parks_moments(self) -> bool:
        return bool(self.role.spec.offload.optimizer) and self._device.type == "cuda"

    def state(self) -> dict[str, float]:
        """Weights, gradients and AdamW's moments."""
        spec, model, layout = self.role.spec, self.plan.sizes_by_role[self.role.name], self.role.spec.layout
        width, sizes = number_bytes(spec.precision, self._device), layout.sizes
        peers = self.plan.replicas(self.role) * sizes.context
        depth = max(map(len, layout.stages(model.layers))) / model.layers
        ends = model.ends if sizes.pipeline == 1 else max(model.head, model.ends - model.head)
        experts = depth * model.experts / (sizes.tensor * sizes.expert)
        own = (depth * (model.body - model.experts) + ends) / sizes.tensor + experts
        trained = (depth * model.adapter / sizes.tensor if model.adapter else own) if spec.optimizer else 0
        frozen = own if model.adapter or not spec.optimizer else 0
        if not isinstance(layout, DTensorConfig):  # Megatron shards the optimizer alone, with the master weights
            shard = (trained + (sizes.expert - 1) * experts * (trained == own)) / peers
            return {
                "weights": width * (frozen + trained),
                "gradients": 4 * trained,
                "optimizer": (8 + 4 * (width < 4)) * shard,
            }
        if layout.cpu_offload and self._device.type == "cuda":
            return {"weights": 0, "gradients": 0, "optimizer": 0}
        shards, copy = layout.fsdp_size or peers, width * (peers == 1 and width < 4)
        weights = (width * frozen + (4 + copy) * trained) / shards
        return {"weights": weights, "gradients": 4 * trained / shards, "optimizer": 8 * trained / shards}

    def _passing(self) -> dict[str, float]:
        """What exists only while a micro-batch runs."""
        spec, model, layout = self.role.spec, self.plan.sizes_by_role[self.role.name], self.role.spec.layout
        width, sizes, trains = number_bytes(spec.precision, self._device), layout.sizes, bool(spec.optimizer)
        tokens = self.plan.micro_batch_tokens(self.role) / sizes.context
        layer = self._layer_activations(width)
        settings = layout.transformer_config_kwargs if isinstance(layout, MegatronConfig) else {}
        recomputes = settings.get("recompute_granularity", "full" if spec.gradient_checkpointing else None) == "full"
        kept = width * model.hidden * self._copies_between_blocks if recomputes else layer
        if not trains or (spec.offload.activations and self._device.type == "cuda"):
            kept = 0
        # The first stage holds as many micro-batches as there are stages, so stages do not divide this.
        activations = tokens * (model.layers * kept + 2 * layer) / sizes.tensor
        outputs, head = model.outputs / sizes.tensor, model.head / sizes.tensor
        logits = tokens * min(outputs, block_width(math.ceil(tokens), self._device))
        learns_the_head = trains and not model.adapter
        workspace = (width + 4 * (2 + trains)) * logits + 2 * width * head * learns_the_head
        if self._computes_exact_kl:  # whole rows of both models' logits, and a copy of the other's head
            workspace += 4 * 4 * min(tokens * outputs, BLOCK_LOGITS[self._device.type]) + width * head
        gathered = self._gathered(width, learns_the_head)
        # malloc keeps the holes that gathered layers and adapters' products leave among the activations, as measured.
        holes = activations * (bool(gathered) + 0.5 * bool(model.adapter)) * (self._device.type == "cpu")
        return {
            "activations": activations,
            "key copies": self._key_copies(width),
            "logits": workspace,
            "gathered weights": gathered,
            "fragmentation": holes,
        }

    def _layer_activations(self, width: int) -> float:
        """What one layer keeps of one token for the backward pass, on all tensor-parallel ranks together."""
        model, layout = self.plan.sizes_by_role[self.role.name], self.role.spec.layout
        norms = (4 + width) * model.norms * self._copies_between_blocks  # the input in fp32, and the output
        attention = width * 2 * (model.queries + model.keys)  # the inputs and the output
        # Megatron's fused activation also keeps the product, which is otherwise computed again.
        feed_forward = width * (3 if layout.backend == "megatron" else 2) * model.feed_forward
        feed_forward += width * 2 * model.routes * model.hidden  # each expert's copy of its input, and its output
        if layout.sizes.expert > 1:  # the router may favour one rank's experts
            feed_forward *= 1.5
        return norms + attention + feed_forward

    @property
    def _copies_between_blocks(self) -> int:
        """Without sequence parallelism, each tensor-parallel rank has every token there."""
        layout = self.role.spec.layout
        return layout.sizes.tensor if layout.sequence_parallel is False else 1

    @property
    def _computes_exact_kl(self) -> bool:
        config = self.plan.config
        if self.role.name != "policy" or not isinstance(config.training, RLConfig):
            return False
        return config.rl.has_exact_kl or (config.algorithm == "distill" and config.distill.teacher.estimator == "full")

    def _key_copies(self, width: int) -> float:
        """Variable-length attention gives each sample its own copy of the keys and values that it shares with others.
        They exist for one layer at a time."""
        if self._device.type != "cuda" or width == 4:  # where attention goes by tiles
            return 0
        model, sizes = self.plan.sizes_by_role[self.role.name], self.role.spec.layout.sizes
        per_token = (2 * width + 4) * model.keys  # keys and values, and one of them in fp32 on its way
        if self.role.spec.optimizer:  # their gradients, which the kernel first writes for each query head
            per_token += 2 * width * (model.keys + model.queries)
        return per_token * self.plan.unshared_tokens(self.role) / (sizes.tensor * sizes.context)

    def _gathered(self, width: int, with_gradients: bool) -> float:
        """FSDP holds the embedding and the head whole throughout, and two layers at a time."""
        model, layout = self.plan.sizes_by_role[self.role.name], self.role.spec.layout
        if not isinstance(layout, DTensorConfig):
            return 0
        if self.plan.replicas(self.role) * layout.sizes.context == 1 and not layout.cpu_offload:
            return 0
        layers = 2 * model.largest_layer if layout.reshard_after_forward is True else model.body / layout.sizes.pipeline
        gradients = (width + 4) * (model.ends + model.largest_layer) * with_gradients
        return (width * (model.ends + layers) + gradients) / layout.sizes.tensor
