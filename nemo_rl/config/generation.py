"""Options of the `generation` section."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.config.engines import SglangConfig, VllmConfig
from nemo_rl.config.section import Arguments, Location, Section, named_or_custom

# With any of these, the distribution that is sampled is not the trainer's.
RESHAPING = (
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_new_tokens",
)
HOTTEST_OF_VLLM = 2.0  # the highest temperature that its API takes

# What null means where the memory planner has no say: on a CPU, and on a GPU of unknown size.
USUAL_MAX_NUM_SEQS = 256
_USUAL_BUCKET_MIB = 256.0
_USUAL_GPU_SHARE = 0.5


class GenerationConfig(Section):
    backend: Annotated[str, named_or_custom(["auto", "builtin", "vllm", "sglang"])] = "auto"
    """The engine: `builtin`, `vllm`, `sglang`, or a class of yours as `PATH.py:NAME`. `auto` is vLLM on GPUs where it
    is installed, and else `builtin`."""
    backend_kwargs: Arguments = Field(default_factory=dict)
    """The options of your own engine."""
    model_name: Location | None = None
    """In `eval`, another spelling of `policy.model_name`. In training, the engines always sample from the policy."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits, in sampling and in training alike. In `eval`, 0 takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. Null takes all."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample from the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: PositiveFloat = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the response."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Is taken from the logit of each token in the response."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Is taken from a token's logit for each time that it is in the response."""
    max_new_tokens: PositiveInt | None = None
    """Most tokens in a response. Null is all that `policy.max_seq_len` leaves."""
    min_new_tokens: NonNegativeInt = 0
    """Tokens that a response has before anything can stop it."""
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    """Tokens that end a response. Null takes every end token of the model and its tokenizer."""
    ignore_eos: bool = False
    """Sample on past those tokens."""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    """More tokens that end a response."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """A response ends with the token that completes one of these texts."""
    length_penalty: float = 1.0
    """Is for beam search, which no engine does."""
    early_stopping: bool = False
    """Is for beam search too."""
    pad_token_id: NonNegativeInt | None = None
    """Is for padding, which no engine needs."""
    max_num_seqs: PositiveInt | None = None
    """Most responses that one replica samples at a time. Null leaves it to the memory planner; on a CPU it is 256."""
    cuda_graphs: bool = True
    """On a GPU, the built-in engine replays each decoding step as a CUDA graph, if the model's code allows it."""
    max_requests_in_flight: PositiveInt | None = None
    """Most requests that one replica holds, running or queued. The rest wait in order. Null is 2 x `max_num_seqs`."""
    sync_bucket_mib: PositiveFloat | None = None
    """Weights reach the engines in buckets of at most this many MiB, or of one tensor where that is larger. Null leaves
    it to the memory planner; on a CPU it is 256."""
    offload: bool | None = None
    """Hand back the engines' memory while another role uses their devices. Null leaves it to the memory planner; on a
    CPU it is true."""
    cluster: DevicesConfig = DevicesConfig()
    urls: list[Location] = Field(default_factory=list)
    """Running servers of `backend`, to use in place of starting engines. Their weights are replaced."""
    vllm_cfg: VllmConfig = VllmConfig()
    sglang_cfg: SglangConfig = SglangConfig()
    endpoint: EndpointConfig = EndpointConfig()

    @property
    def replica_capacity(self) -> int:
        return self.max_requests_in_flight or 2 * (self.max_num_seqs or USUAL_MAX_NUM_SEQS)

    @property
    def sync_bucket_bytes(self) -> int:
        return int((self.sync_bucket_mib or _USUAL_BUCKET_MIB) * 2**20)

    @property
    def reshaping(self) -> list[str]:
        """The keys that make the sampler's log-probs those of another distribution than the trainer's."""
        return [f"generation.{key}" for key in RESHAPING if getattr(self, key) != type(self).model_fields[key].default]

    def with_usual_values(self) -> Self:
        """Return a copy in which the memory planner's options that are still null have their usual values."""
        usual = {"max_num_seqs": USUAL_MAX_NUM_SEQS, "sync_bucket_mib": _USUAL_BUCKET_MIB, "offload": True}
        changes: dict[str, Any] = {name: value for name, value in usual.items() if getattr(self, name) is None}
        for name, engine in (("vllm_cfg", self.vllm_cfg), ("sglang_cfg", self.sglang_cfg)):
            if engine.gpu_memory_utilization is None and not self.urls:  # running servers have their own
                changes[name] = engine.model_copy(update={"gpu_memory_utilization": _USUAL_GPU_SHARE})
        return self.model_copy(update=changes)

    def refusal_of(self, temperature: float) -> str | None:
        """Why the engine cannot sample at it."""
        if self.urls and self.backend == "vllm" and temperature > HOTTEST_OF_VLLM:
            return f"the vLLM servers of generation.urls take a temperature of at most {HOTTEST_OF_VLLM:g}"
        return None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_new_tokens and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens cannot exceed max_new_tokens ({self.max_new_tokens})")
        if self.urls and self.backend not in ("vllm", "sglang"):
            raise ValueError("urls: set backend to vllm or sglang, whichever those servers run")
        if self.urls and self.cluster.is_set:
            raise ValueError("set urls or cluster, not both: running servers have their devices already")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice")
        if problem := self.refusal_of(self.temperature):
            raise ValueError(f"temperature: {problem}")
        return self


class ValidationSamplingConfig(Section):
    num_generations_per_prompt: PositiveInt = 1
    """Responses to each validation prompt. The figures are means over them all."""
    temperature: NonNegativeFloat = 0.0
    """Temperature in validation; 0 takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """As `generation.top_p`, in validation."""
    top_k: PositiveInt | None = None
    """As `generation.top_k`, in validation."""
    max_new_tokens: PositiveInt | None = None
    """Most tokens in a validation response. Null inherits `generation.max_new_tokens`."""
