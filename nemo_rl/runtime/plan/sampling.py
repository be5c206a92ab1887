"""Choosing the engine, the sampling settings and the rewards, for RL and evaluation alike."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from nemo_rl.config.generation import RESHAPING
from nemo_rl.config.policy import LoraConfig, Precision
from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import is_custom
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Task
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.environments.catalog import Environments
from nemo_rl.environments.rewards import Rewards
from nemo_rl.errors import UserError
from nemo_rl.models.experts.routing import layers_with_experts
from nemo_rl.models.generation.interface import ENGINE_INPUTS, EngineSpec, Sampling
from nemo_rl.models.generation.vllm import registry as vllm_registry
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.models.huggingface import can_pack, skeleton
from nemo_rl.models.modalities import check_engine
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.remote_code import trusting
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.plan.placement import Placement, engine_shape
from nemo_rl.runtime.plan.run_plan import is_multi_turn
from nemo_rl.tracking.text import abridged
from nemo_rl.user_code import Custom

_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@contextmanager
def open_rewards(config: RunConfig) -> Iterator[Rewards]:
    """Start the run's rewards. An evaluation that does not ask for accuracy has none."""
    env = config.env
    if config.algorithm == "eval" and not config.eval_parts.rewards:
        env = env.model_copy(update={"reward": None, "rewards": {}})
    with ExitStack() as stack:
        with trusting(config.policy.trust_remote_code):  # for a reward model
            rewards = stack.enter_context(Rewards.open(env, f"{config.algorithm}.env", config.plugins))
        yield rewards


def open_environments(config: RunConfig) -> AbstractContextManager[Environments]:
    return Environments.open(config.env, f"{config.algorithm}.env", config.plugins)


@dataclass(frozen=True)
class SamplingPlan:
    """How prompts are written, responses drawn and replies read."""

    sampling: Sampling
    renderer: PromptRenderer
    replies: ReplyReader
    environments: Environments

    def playable(self, tasks: DiskList[Task], key: str) -> DiskList[Task]:
        """Prepare tasks for their environments, and apply the prompt length limit. `key` names them in messages."""
        return self.renderer.within_limit(self.environments.prepare(tasks), key)

    def example(self, task: Task) -> str:
        """Return a task's prompt as the model sees it, to show at the start of a run."""
        prompt = self.renderer.template.decode(self.renderer.prompt_of(task))
        return f"A prompt ({task.location}):\n{abridged(prompt)}⟦the sampled response⟧\n"


def plan_renderer(config: RunConfig, model: ModelPlan) -> PromptRenderer:
    """Return the prompt renderer, with a length limit that leaves room for the response."""
    if config.algorithm != "eval" or config.eval_parts.responses:  # lm-eval's prompts need no chat template
        model.template.require()
    max_new_tokens = config.generation.max_new_tokens
    max_prompt_length = config.data.max_prompt_length or model.max_seq_len - (max_new_tokens or 1)
    return PromptRenderer(model.template, max_prompt_length, config.data)


def plan_sampling(config: RunConfig, model: ModelPlan, environments: Environments) -> SamplingPlan:
    """Check the generation options against the model, and return how to render, sample and parse."""
    options = config.generation
    renderer = plan_renderer(config, model)
    eos_tokens = () if options.ignore_eos else model.generation_config.eos_token_id
    sampling = Sampling(
        max_new_tokens=options.max_new_tokens or model.max_seq_len,
        stop_tokens=frozenset([*eos_tokens, *options.stop_token_ids]),
        stop_strings=tuple(options.stop_strings),
        **options.model_dump(include={"temperature", *RESHAPING}),
        traced=config.algorithm != "eval",
    )
    key = f"{config.algorithm}.env.response_template"
    replies = ReplyReader(model.template, environments.options.response_template, key)
    if environments.offers_tools:
        replies.require_calls()
    return SamplingPlan(sampling, renderer, replies, environments)


def choose_engine(config: RunConfig, recipe: Recipe, max_seq_len: int, shapes: Placement) -> EngineSpec:
    """Choose the engine's backend and precision. Whether this machine has it is checked by `checked_engine`."""
    backend = _choose_backend(config, engine_shape(shapes), recipe)
    precision = config.policy.precision
    if backend != "builtin":
        precision = _PRECISIONS.get(getattr(config.generation, f"{backend}_cfg").dtype, precision)
    if config.algorithm == "eval":  # which trains no adapter
        recipe = replace(recipe, lora=LoraConfig())
    has_later_turns = is_multi_turn(config) or config.serves or config.only_answers
    spec = EngineSpec(backend, recipe, precision, max_seq_len, config.generation, has_later_turns=has_later_turns)
    _check_has_model(spec)
    if config.algorithm == "eval":
        return spec
    has_experts = bool(layers_with_experts(skeleton(recipe.config())))
    reports_routes = config.rl.router_replay and has_experts and not why_no_routes(spec, shapes)
    return replace(spec, reports_routes=reports_routes, reports_kept=config.generation.replays_cut_offs)


def why_no_routes(spec: EngineSpec, shapes: Placement) -> str | None:
    """Return why the engine cannot report its choices of experts, or None if it can."""
    if not spec.options.has_a_trace:
        return "only the built-in engine and a vLLM that the run starts report them"
    if spec.backend == "vllm":
        return vllm.why_no_routes(spec, engine_shape(shapes).device)
    if not can_pack(spec.recipe.config()):
        return "the built-in engine reports them only for a model that can be packed"
    return None


def _check_has_model(spec: EngineSpec) -> None:
    """Refuse an engine that lacks the policy's architecture, if it is on this machine to be asked."""
    if spec.options.urls:  # the servers are running the model already
        return
    if spec.backend == "vllm":
        vllm_registry.check(spec.recipe.config())
    elif spec.backend == "sglang":
        from nemo_rl.models.generation.sglang import environment, registry, settings

        python = settings.given_python(spec) or environment.built_python()
        if python and python.exists():
            registry.check(spec.recipe.config(), python)


def checked_engine(spec: EngineSpec, model: ModelPlan, shapes: Placement) -> EngineSpec:
    """Check that this machine has the engine and that it can run the model, and load a user's own."""
    shape = engine_shape(shapes)
    vocab_size = model.config.get_text_config().vocab_size
    if max(spec.options.stop_token_ids, default=0) >= vocab_size:
        raise UserError(f"generation.stop_token_ids: the model has only {vocab_size} tokens")
    check_engine(spec.backend, spec.options, model.config, model.template.processor)
    if is_custom(name := spec.options.backend):
        spec = replace(spec, custom=Custom.read(name, "generation.backend", spec.options.backend_kwargs, ENGINE_INPUTS))
    elif spec.options.urls:
        from nemo_rl.models.generation import remote

        remote.check(spec)
    elif spec.backend == "sglang":
        from nemo_rl.models.generation.sglang import settings as sglang

        sglang.check(spec, shape.device)
    elif spec.backend == "vllm":
        vllm.check(spec, shape.device)
    return spec


def _choose_backend(config: RunConfig, shape: ClusterShape, recipe: Recipe) -> Literal["builtin", "vllm", "sglang"]:
    backend = config.generation.backend
    if backend == "auto" and shape.device.type == "cuda" and vllm.installed_version():
        return "builtin" if vllm_registry.lacks(recipe.config()) else "vllm"
    if backend == "vllm":
        return "vllm"
    return "sglang" if backend == "sglang" else "builtin"


def check_length_limits(config: RunConfig, max_seq_len: int) -> None:
    """Check that the limits on the prompt and on the response each leave room for the other."""
    require_below("generation.max_new_tokens", config.generation.max_new_tokens, max_seq_len)
    require_below("data.max_prompt_length", config.data.max_prompt_length, max_seq_len)


def require_below(key: str, limit: int | None, max_seq_len: int) -> None:
    """Refuse a limit on the prompt or the response that leaves no room for the other."""
    if limit and limit >= max_seq_len:
        raise UserError(f"{key} ({limit}) must be below policy.max_seq_len ({max_seq_len}): prompt plus response")
