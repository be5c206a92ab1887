"""The memory of one worker of an engine.

The built-in engine takes what its responses need. vLLM and SGLang reserve a share of the GPU, and what their weights
leave of it is their cache.
"""

import math
from dataclasses import dataclass

import torch

from nemo_rl.config.cluster import GIB
from nemo_rl.config.engines import EngineConfig
from nemo_rl.config.section import is_custom
from nemo_rl.distributed.gpu_memory import GpuMemory
from nemo_rl.models.four_bit.tensors import NF4
from nemo_rl.models.fused.linear import fast_row_count
from nemo_rl.models.generation.builtin.caches import CacheLimits, allocated, padded
from nemo_rl.models.generation.builtin.prefill import PREFILL_TOKENS
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.models.weight_sync import can_lend
from nemo_rl.runtime.plan.run_plan import Load, RunPlan

_GRAPHS = 1 * GIB  # CUDA graphs and the kernels' buffers
_LOGIT_COPIES = 6  # in fp32, while vLLM or SGLang scales, sorts and samples them and takes their log-probs
# SGLang's own estimate of its activations and graphs, which its share does not cover.
_SGLANG_BYTES_PER_TOKEN = 1.5 * 2**20
_SGLANG_PART_OF_THE_GPU = 1 / 6  # that the estimate comes to with its default of tokens in a pass


def number_bytes(precision: str, device: torch.device) -> int:
    """Return the bytes of one number. On a GPU, which may be another machine's, `auto` always means two."""
    if precision == "auto" and device.type == "cuda":
        return 2
    return compute_dtype(precision, device).itemsize


@dataclass(frozen=True)
class EngineMemory:
    """The memory of one worker of a plan's engine. All sizes are in bytes."""

    plan: RunPlan

    @property
    def has_a_share(self) -> bool:
        """Whether it reserves a share of a GPU whose size is known."""
        return self._spec.backend != "builtin" and self._gpu is not None

    @property
    def whole(self) -> float:
        """What `gpu_memory_utilization` is a share of: for vLLM the GPU's memory, and for SGLang the free part."""
        assert self._gpu
        return max(1, self._gpu.free) if self._spec.backend == "sglang" else self._gpu.total

    @property
    def share(self) -> float:
        """The memory that vLLM or SGLang reserves, by its `gpu_memory_utilization`."""
        assert self._options.gpu_memory_utilization
        return self._options.gpu_memory_utilization * self.whole

    @property
    def overhead(self) -> float:
        """The part of the share that is not cache."""
        return self._weights + (_GRAPHS if self._spec.backend == "sglang" else self._workspace)

    @property
    def least(self) -> float:
        """The smallest share with which vLLM or SGLang starts: its cache must hold one sample."""
        longest = self._spec.max_seq_len
        if self._spec.backend == "vllm":
            longest = self._spec.options.vllm_cfg.max_model_len or longest
        # vLLM also wants room for the recurrent states of as many sequences as may run at once.
        more_sequences = self._max_num_seqs - 1 if self._spec.backend == "vllm" else 0
        return self.overhead + self.cache_for(longest) + self._states(more_sequences)

    def cache_for(self, tokens: float) -> float:
        """Return the cache that vLLM or SGLang needs. Workers that outnumber the key heads hold copies of them."""
        model = self._model
        options = self._options
        workers = options.pipeline_parallel_size * min(options.tensor_parallel_size, model.key_heads or 1)
        keys_and_values = 2 * self._width * model.attention_layers * model.keys * tokens / workers
        return keys_and_values + self._states(math.ceil(tokens / self._spec.max_seq_len))

    def _states(self, sequences: int) -> float:
        """Return what the recurrent layers' states of so many sequences take, in fp32."""
        return 4 * self._model.states * sequences / self._spec.workers_per_replica

    def sampling(self) -> dict[str, float]:
        """Return the parts of the engine's memory while it samples."""
        backend = self._spec.backend
        if backend == "builtin":
            return max(map(self._builtin, self.plan.loads), key=lambda parts: sum(parts.values()))
        parts: dict[str, float] = {backend: self.share if self.has_a_share else self.least}
        if backend == "sglang":
            parts["workspace"] = self._workspace
        return parts

    def asleep(self) -> dict[str, float]:
        """Return what the engine keeps while another role has the device."""
        if self._device.type == "cuda":
            # Sleep frees the weights and the cache, and nothing else for certain.
            return {} if self._spec.backend == "builtin" else {"sleeping engine": _GRAPHS + self._logits}
        # Only the adapter is sent again, so the base waits in the CPU's memory, which here is the device's.
        return {"engine weights": self._weights} if self._spec.has_a_fixed_base else {}

    def receiving(self, *, was_asleep: bool) -> dict[str, float]:
        """Return what the engine holds during a weight sync. A sleeping engine wakes its cache only afterwards."""
        if self._spec.backend == "builtin" or (was_asleep and self._device.type == "cuda"):
            parts = self.asleep() | {"engine weights": self._weights}
        else:
            parts = self.sampling()
        if self._borrows_weights:  # an adapter's factors are copied in fp32, and once more to be scaled
            copies = 2 * 4 * self._model.adapter
            if self._changed_embeddings:  # they are exported, and each gets its changed rows in fp32
                copies += self._width * self._changed_embeddings + 2 * 4 * self._model.head
            return parts | {"buckets": copies}
        return parts | {"buckets": self._buckets, "dequantised weights": self._dequantized}

    @property
    def _borrows_weights(self) -> bool:
        return self.plan.is_in_process and can_lend(self.plan.roles[0].spec, self._spec)

    @property
    def _changed_embeddings(self) -> int:
        """The numbers in the embedding and the head, if an adapter trains some of their rows. Those cannot be lent."""
        recipe = self._spec.recipe
        if recipe.lora.rank and (recipe.new_tokens or recipe.unlearned_tokens):
            return self._model.ends
        return 0

    @property
    def _buckets(self) -> float:
        """The buckets of a weight sync, at both ends. A tensor is never split, and the head is the largest."""
        width = number_bytes(self._spec.precision, self.plan.shapes["policy"].device)
        largest = max(self._spec.options.sync_bucket_bytes, width * self._model.head)
        copies = 3 if self._spec.backend == "sglang" else 2  # its server is one more process
        if self._model.adapter:
            # The bucket that brought the adapter stays until the end, and any that it is merged into is copied.
            copies += 2
        # The experts' factors fill many buckets. They stay too, in fp32.
        return copies * min(largest, width * self._model.weights) + 4 * self._model.expert_adapter

    def _builtin(self, load: Load) -> dict[str, float]:
        model = self._model
        rows = min(self._max_num_seqs, load.sequences)
        graphed = self._spec.options.cuda_graphs and self._device.type == "cuda"
        limits = CacheLimits(self._max_num_seqs, self._spec.has_later_turns)
        longest_tail = min(self._spec.max_seq_len, limits.longest_tail(load.prompt_length) + load.response_length)
        prompts = padded(math.ceil(rows / load.group_size), allocated(load.prompt_length), graphed)
        responses = padded(
            fast_row_count(rows) if self._device.type == "cpu" else rows, allocated(longest_tail), graphed
        )
        decoding_tokens = math.prod(prompts) + math.prod(responses)
        # The prefix cache grows only as it is filled. Whatever its limit, it holds the prompt that is being computed.
        cached_tokens = max(min(limits.cached_tokens(decoding_tokens), load.tokens), load.prompt_length)
        cached_sequences = min(limits.cached_sequences(is_recurrent=True), 2 * load.sequences)
        key_width = self._width if self._device.type == "cuda" else 4
        per_channel = (key_width + self._width) * decoding_tokens + 2 * self._width * cached_tokens
        cache: float = per_channel * model.attention_layers * model.keys
        cache += self._states(responses[0] + cached_sequences)
        return {
            "engine weights": self._weights,
            "cache": cache,
            "activations": self._prefill(math.prod(prompts), load.prompt_length),
            "logits": 3 * 4 * rows * model.outputs,
            "dequantised weights": self._dequantized,
        }

    def _prefill(self, tokens: int, longest: int) -> float:
        """Return what one layer takes while the built-in engine computes prompts with so many tokens in all."""
        model = self._model
        in_one_pass = min(tokens, max(PREFILL_TOKENS, longest))
        return self._width * in_one_pass * ((4 + model.routes) * model.hidden + 3 * model.feed_forward)

    @property
    def _weights(self) -> float:
        """The weights that the engine adds to the device. Only the built-in engine holds any in 4 bits."""
        model = self._model
        if self._borrows_weights:
            return self._width * (model.adapter + self._changed_embeddings)
        is_builtin = self._spec.backend == "builtin" and not is_custom(self._spec.options.backend)
        four_bit = model.four_bit if is_builtin else 0
        total = self._width * (model.weights - four_bit + model.adapter) + NF4.bytes_per_value * four_bit
        return total / self._spec.workers_per_replica

    @property
    def _dequantized(self) -> float:
        """The one 4-bit matrix that exists in the compute dtype at a time."""
        return self._width * self._model.largest_four_bit

    @property
    def _logits(self) -> float:
        return _LOGIT_COPIES * 4 * self._max_num_seqs * self._model.outputs

    @property
    def _workspace(self) -> float:
        """What a pass of vLLM or SGLang takes beside the weights and the cache."""
        model = self._model
        options = self._options
        total = self._gpu.total if self._gpu else 0
        if self._spec.backend == "sglang":
            asked = _SGLANG_BYTES_PER_TOKEN * (options.tokens_per_pass or 0)
            return max(asked + _GRAPHS, _SGLANG_PART_OF_THE_GPU * total, self._logits)
        tokens = options.tokens_per_pass or (16384 if total >= 70 * GIB else 8192)  # vLLM's defaults
        widths = (4 + model.routes) * model.hidden + 3 * model.feed_forward / options.tensor_parallel_size
        return _GRAPHS + self._width * tokens * widths + self._logits

    @property
    def _spec(self) -> EngineSpec:
        assert self.plan.engine
        return self.plan.engine

    @property
    def _options(self) -> EngineConfig:
        return getattr(self._spec.options, f"{self._spec.backend}_cfg")

    @property
    def _max_num_seqs(self) -> int:
        assert self._spec.options.max_num_seqs
        return self._spec.options.max_num_seqs

    @property
    def _model(self) -> ModelSizes:
        return self.plan.sizes_by_role["policy"]

    @property
    def _device(self) -> torch.device:
        return self.plan.shapes[self.plan.engine_home].device

    @property
    def _gpu(self) -> GpuMemory | None:
        return self.plan.gpus.get(self.plan.engine_home)

    @property
    def _width(self) -> int:
        return number_bytes(self._spec.precision, self._device)
