"""Options of the `generation` section."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.conditions import NO_PROMPTS, NOT_SUPERVISED, SAMPLING_ONLY
from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.config.engines import USUAL_GPU_SHARE, SglangConfig, VllmConfig
from nemo_rl.config.marks import COMMON, SAME_RESULT, UnusedIf, UsualValue, unused_when
from nemo_rl.config.section import Arguments, Location, Section, is_custom, named_or_custom

# These options cut off a part of the vocabulary. The trainer does the same, if the engine reports what was left.
CUT_OFFS = ("top_p", "top_k", "min_p")
# With any of these options, the engine samples from another distribution than the model's own.
RESHAPING = (
    *CUT_OFFS,
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_new_tokens",
)
HOTTEST_OF_VLLM = 2.0  # the highest temperature that its API takes

# What null means where the memory planner does not choose: on a CPU, and on a GPU of unknown size.
USUAL_MAX_NUM_SEQS = 256
_USUAL_BUCKET_MIB = 256.0


_GREEDY = unused_when("temperature", 0)
_NOT_VLLM = UnusedIf("the engine is not vLLM", lambda run: run.facts.engine not in ("vllm", None))
_NOT_SGLANG = UnusedIf("the engine is not SGLang", lambda run: run.facts.engine not in ("sglang", None))
_NOT_BUILT_IN_ON_GPU = UnusedIf(
    "the engine is not the built-in one on a GPU",
    lambda run: run.facts.engine not in ("builtin", None) or not run.facts.workers_of("generation").on_gpus,
)
_BUILT_IN_BACKEND = UnusedIf("the engine is not your own", lambda run: not is_custom(run.section.backend))
_OWN_DEVICES = UnusedIf("the engines have devices of their own", lambda run: "generation" in run.facts.workers)
_NOTHING_TO_SERVE = UnusedIf(
    "the command neither trains nor is serve",
    lambda run: run.config.algorithm == "eval" and run.config.command != "serve",
)
_ANOTHER_MODEL = UnusedIf(
    "it is not policy.model_name, which the engines always sample from",
    lambda run: run.section.model_name != run.config.policy.model_name,
)


class GenerationConfig(Section):
    """How responses are sampled, and by which engine."""

    backend: Annotated[str, named_or_custom(["auto", "builtin", "vllm", "sglang"]), SAMPLING_ONLY, SAME_RESULT] = "auto"
    """The engine: `builtin`, `vllm`, `sglang`, or your own class as `PATH.py:NAME`. `auto` is vLLM on GPUs if it is
    installed, and `builtin` otherwise."""
    backend_kwargs: Annotated[Arguments, SAMPLING_ONLY, _BUILT_IN_BACKEND] = Field(default_factory=dict)
    """Keyword arguments for your own engine."""
    model_name: Annotated[Location | None, NOT_SUPERVISED, _ANOTHER_MODEL, SAME_RESULT] = None
    """In `eval`, another spelling of `policy.model_name`. In training, the engines always sample from the policy."""
    temperature: Annotated[NonNegativeFloat, SAMPLING_ONLY, NO_PROMPTS, COMMON] = 1.0
    """The sampling temperature. Training divides the logits by it too. In `eval`, 0 is greedy decoding."""
    top_p: Annotated[float, SAMPLING_ONLY, NO_PROMPTS, _GREEDY] = Field(1.0, gt=0, le=1)
    """Sample from the smallest set of tokens whose probabilities add up to this."""
    top_k: Annotated[PositiveInt | None, SAMPLING_ONLY, NO_PROMPTS, _GREEDY] = None
    """Sample from this many of the likeliest tokens. Null uses all."""
    min_p: Annotated[float, SAMPLING_ONLY, NO_PROMPTS, _GREEDY] = Field(0.0, ge=0, le=1)
    """Sample from the tokens whose probability is at least this fraction of the likeliest token's."""
    repetition_penalty: Annotated[PositiveFloat, SAMPLING_ONLY, NO_PROMPTS] = 1.0
    """Penalise tokens that are in the prompt or the response: positive logits are divided by this, and negative ones
    multiplied."""
    presence_penalty: Annotated[float, SAMPLING_ONLY, NO_PROMPTS] = Field(0.0, ge=-2, le=2)
    """Subtract this from the logit of each token that is already in the response."""
    frequency_penalty: Annotated[float, SAMPLING_ONLY, NO_PROMPTS] = Field(0.0, ge=-2, le=2)
    """Subtract this from a token's logit for each time that it is already in the response."""
    max_new_tokens: Annotated[PositiveInt | None, SAMPLING_ONLY, NO_PROMPTS, COMMON] = None
    """The maximum number of tokens in a response. Null is whatever the prompt leaves of `policy.max_seq_len`."""
    min_new_tokens: Annotated[NonNegativeInt, SAMPLING_ONLY, NO_PROMPTS] = 0
    """The number of tokens that a response must have before anything can stop it."""
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    """The tokens that end a response. Null uses every end token of the model and its tokenizer."""
    ignore_eos: Annotated[bool, SAMPLING_ONLY, NO_PROMPTS] = False
    """Keep sampling after an end token."""
    stop_token_ids: Annotated[list[NonNegativeInt], SAMPLING_ONLY, NO_PROMPTS] = Field(default_factory=list)
    """Further tokens that end a response."""
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], SAMPLING_ONLY, NO_PROMPTS] = Field(
        default_factory=list
    )
    """A response ends with the token that completes one of these texts."""
    length_penalty: Annotated[float, SAME_RESULT] = 1.0
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    early_stopping: Annotated[bool, SAME_RESULT] = False
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    pad_token_id: Annotated[NonNegativeInt | None, SAME_RESULT] = None
    """Ignored. It is accepted so that configs for NVIDIA's NeMo RL load."""
    max_num_seqs: Annotated[PositiveInt | None, SAMPLING_ONLY, UsualValue(USUAL_MAX_NUM_SEQS), SAME_RESULT] = None
    """The maximum number of responses that one engine replica samples at a time. Null lets the memory planner decide;
    on a CPU it is 256."""
    cuda_graphs: Annotated[bool, SAMPLING_ONLY, _NOT_BUILT_IN_ON_GPU, SAME_RESULT] = True
    """On a GPU, the built-in engine replays each decoding step as a CUDA graph, if the model's code allows it."""
    max_requests_in_flight: Annotated[PositiveInt | None, SAMPLING_ONLY, SAME_RESULT] = None
    """The maximum number of requests that one replica holds, running or queued. The rest wait in order. Null is 2 x
    `max_num_seqs`."""
    sync_bucket_mib: Annotated[PositiveFloat | None, SAMPLING_ONLY, UsualValue(_USUAL_BUCKET_MIB), SAME_RESULT] = None
    """Weights are sent to the engines in buckets of at most this many MiB. A larger tensor is a bucket of its own. Null
    lets the memory planner decide; on a CPU it is 256."""
    offload: Annotated[bool | None, SAMPLING_ONLY, _OWN_DEVICES, UsualValue(True), SAME_RESULT] = None
    """Free the engines' memory while another role uses their devices. Null lets the memory planner decide; on a CPU it
    is true."""
    cluster: Annotated[DevicesConfig, SAMPLING_ONLY, SAME_RESULT] = DevicesConfig()
    urls: Annotated[list[Location], SAMPLING_ONLY, SAME_RESULT] = Field(default_factory=list)
    """The URLs of running vLLM or SGLang servers, to use instead of starting engines. Training replaces their
    weights."""
    vllm_cfg: Annotated[VllmConfig, SAMPLING_ONLY, _NOT_VLLM, SAME_RESULT] = VllmConfig()
    sglang_cfg: Annotated[SglangConfig, SAMPLING_ONLY, _NOT_SGLANG, SAME_RESULT] = SglangConfig()
    endpoint: Annotated[
        EndpointConfig, SAMPLING_ONLY, _NOTHING_TO_SERVE, unused_when("endpoint.enabled", False), SAME_RESULT
    ] = EndpointConfig()

    @property
    def replica_capacity(self) -> int:
        """The maximum number of requests that one replica holds."""
        return self.max_requests_in_flight or 2 * (self.max_num_seqs or USUAL_MAX_NUM_SEQS)

    @property
    def sync_bucket_bytes(self) -> int:
        return int((self.sync_bucket_mib or _USUAL_BUCKET_MIB) * 2**20)

    @property
    def has_a_trace(self) -> bool:
        """Whether the engine can report the experts that it chose and the tokens that a cut-off left."""
        return self.backend in ("auto", "builtin", "vllm") and not self.urls

    @property
    def replays_cut_offs(self) -> bool:
        """Whether a cut-off is set, and the engine reports the tokens that it leaves."""
        if self.backend != "builtin" and not self.vllm_cfg.can_return_masks:
            return False
        return self.has_a_trace and any(f"generation.{key}" in self.reshaping for key in CUT_OFFS)

    @property
    def unreplayed(self) -> list[str]:
        """The keys that are set and make the sampler's distribution differ from the trainer's."""
        replayed = [f"generation.{key}" for key in CUT_OFFS] if self.replays_cut_offs else []
        return [key for key in self.reshaping if key not in replayed]

    @property
    def reshaping(self) -> list[str]:
        """The keys that are set and make the sampler's distribution differ from the model's own."""
        return [f"generation.{key}" for key in RESHAPING if getattr(self, key) != type(self).model_fields[key].default]

    def with_usual_values(self) -> Self:
        """Return a copy in which the memory planner's options that are still null have their usual values."""
        usual = {"max_num_seqs": USUAL_MAX_NUM_SEQS, "sync_bucket_mib": _USUAL_BUCKET_MIB, "offload": True}
        changes: dict[str, Any] = {name: value for name, value in usual.items() if getattr(self, name) is None}
        for name, engine in (("vllm_cfg", self.vllm_cfg), ("sglang_cfg", self.sglang_cfg)):
            if engine.gpu_memory_utilization is None and not self.urls:  # running servers have their own
                changes[name] = engine.model_copy(update={"gpu_memory_utilization": USUAL_GPU_SHARE})
        return self.model_copy(update=changes)

    def refusal_of(self, temperature: float) -> str | None:
        """Return why the engine cannot sample at this temperature, or None if it can."""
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
    """How responses are sampled in validation."""

    num_generations_per_prompt: PositiveInt = 1
    """The number of responses to each validation prompt. The metrics are means over all of them."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in validation. 0 is greedy decoding."""
    top_p: Annotated[float, _GREEDY] = Field(1.0, gt=0, le=1)
    """Like `generation.top_p`, for validation."""
    top_k: Annotated[PositiveInt | None, _GREEDY] = None
    """Like `generation.top_k`, for validation."""
    max_new_tokens: PositiveInt | None = None
    """The maximum number of tokens in a validation response. Null uses `generation.max_new_tokens`."""
