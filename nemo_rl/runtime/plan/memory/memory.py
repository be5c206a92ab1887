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
from nemo_rl.models.four_bit.tensors import NF4
from nemo_rl.models.policy.reference_states import BLOCK_HEIGHT
from nemo_rl.models.policy.vocabulary import KEPT_LOGITS, block_width
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.runtime.plan.memory.engine_memory import EngineMemory, number_bytes
from nemo_rl.runtime.plan.memory.trained_bytes import TrainedBytes, trained_bytes
from nemo_rl.runtime.plan.model_specs import Role
from nemo_rl.runtime.plan.run_plan import RunPlan

USABLE = 0.95  # the allocator's blocks never pack tightly
# For each process: Python with torch and transformers, or a CUDA context with its libraries.
_RUNTIME = {"cpu": 0.85 * GIB, "cuda": 0.9 * GIB}
_NCCL_BUFFERS = 1 * GIB


class Phase(NamedTuple):
    """One part of a step, such as sampling or training the policy, with the memory that a device then needs."""

    home: str  # the role whose devices it runs on
    name: str
    parts: dict[str, float]  # in bytes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def room(plan: RunPlan, home: str) -> float | None:
    """Return the usable bytes of one device of a role, or None for a GPU of unknown size.

    CPU workers share this machine's memory.
    """
    if not plan.shapes[home].gpus_per_node:
        workers = sum(shape.workers_per_node for shape in plan.shapes.values() if not shape.gpus_per_node)
        return USABLE * usable_memory() / workers
    if not (gpu := plan.gpus.get(home)):
        return None
    allowed = gpu.total * (plan.config.cluster.resources.gpu_memory_fraction or 1)
    return max(0, min(allowed, gpu.free - (1 - USABLE) * gpu.total))


def phases(plan: RunPlan) -> list[Phase]:
    """Return the phases of a step, on every role's devices."""
    found = [phase for home in plan.shapes for phase in _phases_at(plan, home)]
    return [phase._replace(parts={name: size for name, size in phase.parts.items() if size}) for phase in found]


def _phases_at(plan: RunPlan, home: str) -> Iterator[Phase]:
    models = [_ModelMemory(role, plan) for role in plan.roles if role.home == home]
    engine = plan.engine if home == plan.engine_home else None
    if engine and engine.options.urls:
        engine = None
    runtime = {"runtime": _runtime(plan, home, bool(models), engine.backend if engine else None)}

    def waiting_models(running: _ModelMemory | None = None) -> dict[str, float]:
        idle = [model for model in models if not model.role.is_the_policy and model is not running]
        return {"idle models": sum(model.while_waiting() for model in idle)}

    waiting_engine: dict[str, float] = {}
    if engine:
        memory = EngineMemory(plan)
        sleeps = bool(engine.options.offload and models)
        yield Phase(home, "sampling", memory.sampling() | waiting_models() | runtime)
        yield Phase(home, "sending weights", memory.receiving(was_asleep=sleeps) | waiting_models() | runtime)
        waiting_engine = memory.asleep() if sleeps else memory.sampling()
    for model in models:
        parts = plan.config.eval_parts
        if plan.config.algorithm == "eval" and model.role.name == "policy" and not (parts.loss or parts.lm_eval):
            name = "loading the policy"
            own = model.state()
        else:
            name = f"{'training' if model.role.spec.optimizer else 'scoring with'} the {model.role.name}"
            own = model.while_running()
        both = {part: own.get(part, 0) + waiting_engine.get(part, 0) for part in own | waiting_engine}
        running = models[0] if model.role.is_the_policy else model
        yield Phase(home, name, both | waiting_models(running) | runtime)


def _runtime(plan: RunPlan, home: str, has_models: bool, engine: str | None) -> float:
    """Return the bytes that a device's processes take before any tensor is made."""
    shape = plan.shapes[home]
    processes = 1 if has_models else 0
    if engine and not plan.is_in_process:
        processes += 2 if engine == "sglang" else 1  # its server is a process beside the worker
    uses_nccl = shape.gpus_per_node and sum(each.world_size for each in plan.shapes.values()) > 1
    return processes * _RUNTIME[shape.device.type] + (_NCCL_BUFFERS if uses_nccl else 0)


@dataclass(frozen=True)
class _ModelMemory:
    """The memory of one model on one of its devices, in bytes.

    Throughout, `width` is the size in bytes of a number in the compute precision, and 4 is that of an fp32 number.
    """

    role: Role
    plan: RunPlan

    @property
    def _model(self) -> ModelSizes:
        return self.plan.sizes_by_role[self.role.name]

    @property
    def _device(self) -> torch.device:
        return self.plan.shapes[self.role.home].device

    @property
    def _dtype(self) -> torch.dtype:
        """What the model computes in. Its GPU may be another machine's, so this machine cannot be asked."""
        if self.role.spec.precision != "auto" or self._device.type != "cuda":
            return compute_dtype(self.role.spec.precision, self._device)
        gpu = self.plan.gpus.get(self.role.home)
        return torch.float16 if gpu and not gpu.has_bf16 else torch.bfloat16

    def while_waiting(self) -> float:
        """Return what stays on the device while another role runs."""
        if self.role.spec.offload.parameters and self._device.type == "cuda":
            return 0
        return sum(self._between_updates().values())

    def _between_updates(self) -> dict[str, float]:
        state = self.state()
        return {"weights": state["weights"], "optimizer": 0 if self._offloads_optimizer else state["optimizer"]}

    def while_running(self) -> dict[str, float]:
        """Return the parts of the model's peak, while it trains or scores."""
        transient = self._transient()
        if self.role.is_the_policy:
            return _ModelMemory(self.plan.role("policy"), self.plan)._between_updates() | transient
        state = self.state()
        if self._offloads_optimizer:  # its state comes to the GPU only once the activations have gone
            state["optimizer"] = max(0, state["optimizer"] - sum(transient.values()))
        return state | transient

    @property
    def _offloads_optimizer(self) -> bool:
        return bool(self.role.spec.offload.optimizer) and self._device.type == "cuda"

    def state(self) -> dict[str, float]:
        """Return the bytes of the weights, the gradients and the optimizer's state."""
        spec = self.role.spec
        model = self._model
        layout = spec.layout
        sizes = layout.sizes
        width = number_bytes(spec.precision, self._device)
        peers = self.plan.replicas(self.role) * sizes.context  # the ranks that hold the same part of the model

        # Count this rank's parameters, in the largest pipeline stage. The "ends" are the embedding and the head.
        layer_share = max(map(len, layout.stages(model.layers))) / model.layers
        ends = model.ends if sizes.pipeline == 1 else max(model.head, model.ends - model.head)
        others = (layer_share * (model.body - model.experts - model.four_bit) + ends) / sizes.tensor
        share_of_experts = layer_share / (sizes.tensor * sizes.expert)
        frozen, frozen_experts = others, share_of_experts * model.experts
        if not spec.optimizer:
            trained, trained_experts = 0.0, 0.0
        elif model.adapter:
            trained = layer_share * (model.adapter - model.expert_adapter) / sizes.tensor
            trained_experts = share_of_experts * model.expert_adapter
        else:
            trained, trained_experts = frozen, frozen_experts
            frozen, frozen_experts = 0.0, 0.0

        # Expert parallelism has used some of the peers already, so the experts are sharded over fewer.
        shards = (layout.fsdp_size or peers) if isinstance(layout, DTensorConfig) else peers
        expert_shards = shards // math.gcd(shards, sizes.expert)
        trained_shard = trained / shards + trained_experts / expert_shards
        each = TrainedBytes(0, 0)
        if trained_shard:
            in_matrices = 1.0 if model.adapter else 1 - ends / (sizes.tensor * shards * trained_shard)
            each = trained_bytes(spec, self._dtype, in_matrices=in_matrices, has_peers=peers > 1)

        if not isinstance(layout, DTensorConfig):  # Megatron shards only the optimizer, with the master weights
            return {
                "weights": width * (frozen + frozen_experts + trained + trained_experts),
                "gradients": 4 * (trained + trained_experts),
                "optimizer": each.optimizer * trained_shard,
            }
        if layout.cpu_offload and self._device.type == "cuda":
            return {"weights": 0, "gradients": 0, "optimizer": 0}
        frozen_shard = frozen / shards + frozen_experts / expert_shards
        weights = width * frozen_shard + each.weights * trained_shard
        weights += NF4.bytes_per_value * layer_share * model.four_bit  # which FSDP does not shard
        return {"weights": weights, "gradients": 4 * trained_shard, "optimizer": each.optimizer * trained_shard}

    def _transient(self) -> dict[str, float]:
        """Return the bytes of what exists only while a micro-batch runs."""
        spec = self.role.spec
        width = number_bytes(spec.precision, self._device)
        tokens = self.plan.micro_batch_tokens(self.role) / spec.layout.sizes.context
        trains_the_head = bool(spec.optimizer) and not self._model.adapter
        activations = self._activations(tokens, width)
        gathered = self._gathered(width, with_gradients=trains_the_head)
        # malloc keeps the holes that gathered layers and adapters' products leave among the activations, as measured.
        holes = 0.0
        if self._device.type == "cpu" and gathered:
            holes += 1
        if self._device.type == "cpu" and self._model.adapter:
            holes += 0.5
        return {
            "activations": activations,
            "kept prompt": self._kept_prompt(width),
            "key copies": self._key_copies(width),
            "logits": self._logits(tokens, width, trains_the_head),
            "gathered weights": gathered,
            "dequantised weights": width * self._model.largest_four_bit,
            "fragmentation": activations * holes,
        }

    def _activations(self, tokens: float, width: int) -> float:
        """Return the bytes that all layers keep for the backward pass, plus those of two layers at work."""
        spec = self.role.spec
        layer = self._layer_activations(width)
        settings = spec.layout.transformer_config_kwargs if isinstance(spec.layout, MegatronConfig) else {}
        recomputes = settings.get("recompute_granularity", "full" if spec.gradient_checkpointing else None) == "full"
        if not spec.optimizer or (spec.offload.activations and self._device.type == "cuda"):
            kept = 0.0
        elif recomputes:
            kept = width * self._model.hidden * self._copies_between_blocks
        else:
            kept = layer
        # The first stage holds as many micro-batches as there are stages, so stages do not divide this.
        return tokens * (self._model.layers * kept + 2 * layer) / spec.layout.sizes.tensor

    def _kept_prompt(self, width: int) -> float:
        """Return the bytes of the keys and values that a prompt keeps for later micro-batches, with their gradients."""
        spec = self.role.spec
        plan = self.plan
        tokens = plan.micro_batch_tokens(self.role)
        if not (plan.engine and spec.keeps_prefixes) or tokens >= plan.group_size * plan.longest_read(self.role):
            return 0
        per_number = width + 4 if spec.optimizer else width
        prompt = plan.loads[0].prompt_length + plan.hint_tokens(self.role)
        numbers = 2 * self._model.attention_layers * self._model.keys * min(tokens, prompt)
        return per_number * numbers / (spec.layout.sizes.tensor * spec.layout.sizes.context)

    def _logits(self, tokens: float, width: int, trains_the_head: bool) -> float:
        """Return the bytes that log-probs take. Logits exist for one block of the vocabulary at a time."""
        spec = self.role.spec
        outputs = self._model.outputs / spec.layout.sizes.tensor
        head = self._model.head / spec.layout.sizes.tensor
        logits = tokens * min(outputs, block_width(math.ceil(tokens), self._device))
        fp32_copies = 3 if spec.optimizer else 2
        total = (width + 4 * fp32_copies) * logits
        if spec.optimizer and not spec.gradient_checkpointing:
            total += width * min(tokens * outputs, KEPT_LOGITS[self._device.type])
        if trains_the_head:
            total += 2 * width * head
        if self._computes_exact_kl:  # a block's terms and gradients in fp32, and a copy of the other model's head
            total += 4 * 12 * min(tokens, BLOCK_HEIGHT[self._device.type]) * outputs + width * head
        return total

    def _layer_activations(self, width: int) -> float:
        """Return the bytes that one layer keeps of one token for the backward pass, on all tensor-parallel ranks."""
        model = self._model
        layout = self.role.spec.layout
        per_norm = 4 + width  # the input in fp32, and the output
        if model.has_fused_norms and layout.backend == "dtensor":
            per_norm = 2 * width if self._device.type == "cuda" else width  # only torch's own kernel keeps the output
        norms = per_norm * model.norms * self._copies_between_blocks
        attention: float = width * 2 * (model.queries + model.keys)  # the inputs and the output
        if model.recurrent_width:  # as measured, for each channel of such a layer
            attention += (4 + 5 * width) * model.recurrent_width * (1 - model.attention_layers / model.layers)
        # Megatron's fused activation also keeps the product, which is otherwise computed again.
        feed_forward = width * (3 if layout.backend == "megatron" else 2) * model.feed_forward
        feed_forward += width * 2 * model.routes * model.hidden  # each expert's copy of its input, and its output
        if model.expert_adapter:  # adapted projections give fp32
            feed_forward += (4 - width) * (2 * model.feed_forward + model.routes * model.hidden)
        if layout.sizes.expert > 1:  # the router may favour one rank's experts
            feed_forward *= 1.5
        return norms + attention + feed_forward

    @property
    def _copies_between_blocks(self) -> int:
        """How many tensor-parallel ranks hold a token between layers: all of them, without sequence parallelism."""
        layout = self.role.spec.layout
        return layout.sizes.tensor if layout.sequence_parallel is False else 1

    @property
    def _computes_exact_kl(self) -> bool:
        config = self.plan.config
        with_the_reference = isinstance(config.training, RLConfig) and config.rl.has_exact_kl
        with_the_teacher = config.teacher is not None and config.teacher.is_exact
        return self.role.name == "policy" and (with_the_reference or with_the_teacher)

    def _key_copies(self, width: int) -> float:
        """Return the bytes of the keys and values that variable-length attention copies.

        Each sample gets its own copy of those that it shares with others. They exist for one layer at a time.
        """
        if self._device.type != "cuda" or width == 4:  # where attention goes by tiles
            return 0
        model = self._model
        sizes = self.role.spec.layout.sizes
        per_token = (2 * width + 4) * model.keys  # keys and values, and one of them in fp32 on its way
        if self.role.spec.optimizer:  # their gradients, which the kernel first writes for each query head
            per_token += 2 * width * (model.keys + model.queries)
        return per_token * self.plan.unshared_tokens(self.role) / (sizes.tensor * sizes.context)

    def _gathered(self, width: int, with_gradients: bool) -> float:
        """Return the bytes that FSDP gathers: the embedding and the head throughout, and two layers at a time."""
        model = self._model
        layout = self.role.spec.layout
        if not isinstance(layout, DTensorConfig):
            return 0
        if self.plan.replicas(self.role) * layout.sizes.context == 1 and not layout.cpu_offload:
            return 0
        own_share = 1 - model.experts / model.body * (1 - 1 / layout.sizes.expert)  # other ranks' experts stay there
        layer = own_share * model.largest_layer
        layers = 2 * layer if layout.reshard_after_forward is True else own_share * model.body / layout.sizes.pipeline
        layers *= 1 - model.four_bit / model.body  # 4-bit layers are whole on every rank already
        gradients = (width + 4) * (model.ends + layer) if with_gradients else 0
        return (width * (model.ends + layers) + gradients) / layout.sizes.tensor
