"""The memory of the fullest device in each phase of a step, if every sample is as long as it may be."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_rl.algorithms.planning.outline import Outline
from nemo_rl.algorithms.preflight.cast import Role
from nemo_rl.config.cluster import GIB
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.models.generation.builtin.shared_cache import padded
from nemo_rl.models.policy.vocabulary import block_width
from nemo_rl.models.precision import compute_dtype

# For each process: Python with torch and transformers, or a CUDA context with its libraries.
_RUNTIME = {"cpu": 0.85 * GIB, "cuda": 0.9 * GIB}
_ENGINE_WORKSPACE = 1.5 * GIB  # of vLLM's or SGLang's share, beside weights and cache


class Phase(NamedTuple):
    home: str
    name: str
    parts: dict[str, float]  # in bytes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def phases(outline: Outline, capacity: float | None) -> list[Phase]:
    """`capacity` is one GPU's, of which vLLM and SGLang take a share."""
    found = []
    for home, shape in outline.shapes.items():
        device, engine = shape.device, outline.engine if home == outline.engine_home else None
        models = [_Model(role, outline) for role in outline.roles if role.home == home]
        if engine and engine.options.urls:
            engine = None
        sampler = _engine(outline, capacity) if engine else {}
        processes = 1 if outline.is_in_process else bool(models) + bool(engine)
        runtime = {"runtime": processes * _RUNTIME[device.type]}

        def idle(but: "_Model | None", models: list[_Model] = models) -> dict[str, float]:
            return {"idle models": sum(model.at_rest() for model in models if model is not but)}

        if engine:
            found.append(Phase(home, "sampling", sampler | idle(None) | runtime))
            loaded = {name: size for name, size in sampler.items() if name not in ("cache", "logits")}
            found.append(Phase(home, "sending weights", loaded | _buckets(outline) | idle(None) | runtime))
        awake = sampler if engine and not engine.options.offload else {}
        for model in models:
            name = f"{'training' if model.role.spec.optimizer else 'scoring with'} the {model.role.name}"
            if outline.config.algorithm != "eval" or model.role.name != "policy":
                found.append(Phase(home, name, model.at_work() | idle(model) | awake | runtime))
    return [phase._replace(parts={name: size for name, size in phase.parts.items() if size}) for phase in found]


def engine_needs(outline: Outline) -> float:
    """The least that vLLM or SGLang runs in: its weights, and the cache of one sample."""
    assert outline.engine
    model, width = (
        outline.anatomies["policy"],
        _width(outline.engine.precision, outline.shapes[outline.engine_home].device),
    )
    cache = 2 * model.layers * model.keys * outline.engine.max_seq_len
    return width * (model.weights + cache) / outline.engine.workers_per_replica + _ENGINE_WORKSPACE


def _engine(outline: Outline, capacity: float | None) -> dict[str, float]:
    assert outline.engine
    engine, model, shape = outline.engine, outline.anatomies["policy"], outline.shapes[outline.engine_home]
    width = _width(engine.precision, shape.device)
    if engine.backend != "builtin":
        share = getattr(engine.options, f"{engine.backend}_cfg").gpu_memory_utilization
        return {engine.backend: share * capacity if capacity else engine_needs(outline)}
    groups = math.ceil(outline.groups / shape.world_size) * (1 + outline.config.max_staleness)
    rows = min(engine.options.max_num_seqs, groups * outline.group_size)
    response = engine.options.max_new_tokens or outline.sample_length
    extents = (math.ceil(rows / outline.group_size), outline.prompt_length), (rows, response)
    graphed = engine.options.cuda_graphs and shape.device.type == "cuda"
    tokens = sum(math.prod(padded(*extent, graphed)) for extent in extents)
    cache = (4 + width) * model.layers * model.keys * tokens  # keys are kept in fp32
    return {"engine weights": width * model.weights, "cache": cache, "logits": 3 * 4 * rows * model.outputs}


def _buckets(outline: Outline) -> dict[str, float]:
    """The sender's and the receiver's. A tensor is never split, and the head is the largest."""
    assert outline.engine
    model, width = outline.anatomies["policy"], _width(outline.engine.precision, outline.shapes["policy"].device)
    largest = max(outline.engine.options.sync_bucket_bytes, width * model.head * (not model.adapter))
    return {"buckets": 2 * min(largest, 4 * model.adapter or width * model.weights)}


def _width(precision: str, device: torch.device) -> int:
    """Bytes of a number. The GPU may be on another machine, and on any, `auto` takes two."""
    return 2 if (precision, device.type) == ("auto", "cuda") else compute_dtype(precision, device).itemsize


@dataclass(frozen=True)
class _Model:
    role: Role
    outline: Outline

    @property
    def _device(self) -> torch.device:
        return self.outline.shapes[self.role.home].device

    def at_rest(self) -> float:
        if self.role.spec.offload.parameters and self._device.type == "cuda":
            return 0
        state = self._state()
        return state["weights"] + state["optimizer"] * (not self._parks_moments)

    def at_work(self) -> dict[str, float]:
        state, passing = self._state(), self._passing()
        if self._parks_moments:  # they are there only once the activations have gone
            return state | passing | {"optimizer": max(0, state["optimizer"] - sum(passing.values()))}
        return state | passing

    @property
    def _parks_moments(self) -> bool:
        return self.role.spec.offload.optimizer and self._device.type == "cuda"

    def _state(self) -> dict[str, float]:
        """Weights, gradients and AdamW's moments."""
        spec, model, layout = self.role.spec, self.outline.anatomies[self.role.name], self.role.spec.layout
        width, sizes = _width(spec.precision, self._device), layout.sizes
        peers = self.outline.replicas(self.role) * sizes.context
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
        spec, model, layout = self.role.spec, self.outline.anatomies[self.role.name], self.role.spec.layout
        width, sizes, trains = _width(spec.precision, self._device), layout.sizes, bool(spec.optimizer)
        tokens = self.outline.micro_batch_tokens(self.role) / sizes.context
        # A norm keeps its input in fp32 and its output. Attention keeps its inputs and its output.
        layer = (4 + width) * model.norms + width * (2 * model.queries + 2 * model.keys + 2 * model.feed_forward)
        kept = width * model.hidden if spec.gradient_checkpointing else layer
        if not trains or (spec.offload.activations and self._device.type == "cuda"):
            kept = 0
        # The first stage holds as many micro-batches as there are stages, so stages do not divide this.
        activations = tokens * (model.layers * kept + 2 * layer) / sizes.tensor
        outputs, head = model.outputs / sizes.tensor, model.head / sizes.tensor
        logits = tokens * min(outputs, block_width(math.ceil(tokens), self._device))
        learns_the_head = trains and not model.adapter
        workspace = (width + 4 * (2 + trains)) * logits + 2 * width * head * learns_the_head
        gathered = self._gathered(width, learns_the_head)
        # malloc keeps the holes that gathered layers and adapters' products leave among the activations, as measured.
        holes = activations * (bool(gathered) + 0.5 * bool(model.adapter)) * (self._device.type == "cpu")
        return {"activations": activations, "logits": workspace, "gathered weights": gathered, "fragmentation": holes}

    def _gathered(self, width: int, with_gradients: bool) -> float:
        """FSDP holds the embedding and the head whole throughout, and two layers at a time."""
        model, layout = self.outline.anatomies[self.role.name], self.role.spec.layout
        if not isinstance(layout, DTensorConfig):
            return 0
        if self.outline.replicas(self.role) * layout.sizes.context == 1 and not layout.cpu_offload:
            return 0
        layers = 2 * model.largest_layer if layout.reshard_after_forward is True else model.body / layout.sizes.pipeline
        gradients = (width + 4) * (model.ends + model.largest_layer) * with_gradients
        return (width * (model.ends + layers) + gradients) / layout.sizes.tensor
