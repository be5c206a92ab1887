"""Options of an RL or distillation run that cannot go together, each with its reason."""

from collections.abc import Iterator

from nemo_rl.config.data import DataConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.objective import GROUP_ESTIMATORS
from nemo_rl.config.parallel import Layout
from nemo_rl.config.rl import DistillConfig, PPOConfig, RLConfig
from nemo_rl.config.section import is_custom
from nemo_rl.config.teacher import TeacherConfig


def conflicts(options: RLConfig, section: str, generation: GenerationConfig) -> Iterator[str]:
    """Yield a message for each combination of an RL algorithm's options that cannot work."""
    yield from _in_advantages(options, section)
    yield from _in_groups(options, section)
    yield from _in_kl(options, section)
    yield from _with_generation(options, section, generation)
    if isinstance(options, DistillConfig):
        yield from _with_the_teacher(options)
    elif not options.env.has_a_reward:
        yield f"{section}.env.reward: {section} learns from a reward, so it needs one"


def hint_conflicts(teacher: TeacherConfig, section: str, data: DataConfig, layout: Layout) -> Iterator[str]:
    """Yield a message for each option that keeps a teacher from reading its hint."""
    if not teacher.hint:
        return
    key = f"{section}.teacher.hint"
    if teacher.is_exact and layout.sizes.context > 1:
        yield (
            f"{key}: with context parallelism, the hint would put the teacher's tokens on other workers than the "
            "student's, and an exact divergence needs both on one. Set context_parallel_size=1."
        )
    if section == "sft" and data.tokenization.cuts_prompts:
        yield (
            f"{key} goes into the whole prompt, so set data.tokenization.truncation_side to right or null, and no "
            "data.tokenization.max_prompt_length"
        )
    if section == "distill" and data.overlong_prompts not in ("drop", "error"):
        yield f"{key} goes into the whole prompt, so set data.overlong_prompts to drop or error"


def _in_advantages(options: RLConfig, section: str) -> Iterator[str]:
    name, has_critic = options.advantage.name, isinstance(options, PPOConfig)
    if name == "gae" and not has_critic:
        yield f"{section}.advantage.name: gae needs a critic's values, which `nemo-rl ppo` has"
    if name != "gae" and has_critic and not is_custom(name):
        yield f"ppo.advantage.name: {name} would not read the critic's values. `nemo-rl grpo` runs it without a critic."
    if name == "none" and (section != "distill" or options.kl_reward.coeff):
        yield (
            f"{section}.advantage.name: none learns nothing from rewards, so it is for `nemo-rl distill` without "
            "kl_reward"
        )
    if name == "remax" and any(part.reward_scope != "response" for part in options.env.parts.values()):
        yield (
            f"{section}.advantage.name: remax scores one greedy response on its own, which a reward of whole groups or "
            "batches (reward_scope) cannot do"
        )
    if name == "gdpo" and not (options.reward_parts or options.env.name == "nemo_gym"):
        yield f"{section}.advantage.parts: gdpo compares several rewards, so name them here or in {section}.env.rewards"
    if name == "gdpo" and (options.kl_reward.coeff or options.shaping.changes_rewards):
        yield (
            f"{section}.advantage.name: gdpo reads the parts of the reward, and {section}.shaping and "
            f"{section}.kl_reward change only their sum"
        )


def _in_groups(options: RLConfig, section: str) -> Iterator[str]:
    dynamic, name = options.dynamic_sampling, options.advantage.name
    comparing = {
        f"the estimator {name}": name in GROUP_ESTIMATORS and options.env.has_a_reward,
        f"{section}.dynamic_sampling": dynamic.mode != "none",
        f"{section}.shaping.mask_equal_groups": options.shaping.mask_equal_groups,
    }
    for what, is_on in comparing.items():
        if is_on and options.num_generations_per_prompt < 2:
            yield (
                f"{section}.num_generations_per_prompt: {what} compares the responses to a prompt, "
                "so it needs at least 2"
            )
    part = options.env.rewards.get(dynamic.metric.removeprefix("reward/").partition("/")[0])
    if dynamic.mode != "none" and part and part.sources:
        yield (
            f"{section}.dynamic_sampling.metric: {dynamic.metric} has a data_source, so it does not score every prompt"
        )
    if options.prompts_per_round * dynamic.max_rounds < options.num_prompts_per_step:
        yield (
            f"{section}.dynamic_sampling: {dynamic.max_rounds} max_rounds of {options.prompts_per_round} "
            f"prompts_per_round cannot fill a step's {options.num_prompts_per_step} prompts"
        )


def _in_kl(options: RLConfig, section: str) -> Iterator[str]:
    if options.kl_reward.target and options.kl_reward.horizon < options.samples_per_step:
        yield f"{section}.kl_reward.horizon must be at least a step's {options.samples_per_step} samples"
    is_plain = options.kl_estimator != "full" and not options.kl_estimator.endswith("+")
    if options.kl_coeff and options.kl_weighting != "none" and not is_plain:
        yield (
            f"{section}.kl_weighting: kl_estimator={options.kl_estimator} already has the divergence's gradient, "
            "so use k1, k2, k3 or abs"
        )
    if options.has_exact_kl and options.reference.cluster.is_set:
        yield (
            f"{section}.reference.cluster: the full KL compares whole distributions, which are too large to send, "
            "so the reference must share the policy's devices"
        )


def _with_generation(options: RLConfig, section: str, generation: GenerationConfig) -> Iterator[str]:
    loss, buffer, limit = options.loss, options.shaping.overlong_buffer, generation.max_new_tokens
    if not generation.temperature:
        yield "generation.temperature: RL learns from the differences of samples, so it must be above 0"
    if options.corrects_for_the_sampler and generation.unreplayed:
        yield (
            f"{section}.importance_sampling compares the sampler's log-probs with the trainer's, and with "
            f"{generation.unreplayed[0]} they are of another distribution. Leave that at its default, or set "
            f"{section}.importance_sampling.level=none."
        )
    comparing = {
        "loss.anchor=sampler": loss.anchor == "sampler",
        "kl_weighting=sampler": options.kl_weighting == "sampler" and options.kl_coeff > 0,
        "rejection": options.rejection.is_on,
    }
    for key, is_on in comparing.items():
        if is_on and generation.unreplayed:
            yield (
                f"{section}.{key} compares the sampler's log-probs with the trainer's, and with "
                f"{generation.unreplayed[0]} they are of another distribution. Leave one of the two at its default."
            )
    if loss.divides_by_a_constant and not (loss.normalizer or limit):
        yield (
            f"{section}.loss.aggregation: constant divides by {section}.loss.normalizer "
            "or generation.max_new_tokens, so set one of them"
        )
    if buffer > (limit or 0) and not options.shaping.overlong_counts_prompt:
        yield (
            f"{section}.shaping.overlong_buffer is the last {buffer} tokens before the limit, so set "
            "generation.max_new_tokens to at least that"
        )
    if generation.ignore_eos and not (generation.stop_strings or generation.stop_token_ids):
        for key in ("zero_truncated", "mask_truncated"):
            if getattr(options.shaping, key):
                yield (
                    f"{section}.shaping.{key}: with generation.ignore_eos every response is cut off, "
                    "so nothing is learned"
                )
    if options.fire.enabled and (problem := generation.refusal_of(options.fire.temperature)):
        yield f"{section}.fire.temperature: {problem}"
    if options.fire.enabled and (generation.presence_penalty or generation.frequency_penalty):
        yield (
            f"{section}.fire draws the first token in a request of its own, which a presence or frequency penalty "
            "would not count"
        )


def _with_the_teacher(options: DistillConfig) -> Iterator[str]:
    teacher = options.teacher
    if not teacher.is_set:
        yield "distill.teacher.model_name: this key is required, unless the model teaches itself (teacher.hint)"
    if teacher.is_exact and teacher.cluster.is_set:
        yield (
            "distill.teacher.cluster: the full KL compares whole distributions, which are too large to send, so the "
            "teacher must share the policy's devices"
        )
    selecting = {
        "dynamic_sampling": options.dynamic_sampling.mode != "none",
        "shaping.mask_equal_groups": options.shaping.mask_equal_groups,
        "resampling": options.resampling.method != "none",
    }
    for key, is_on in selecting.items():
        if is_on and not options.env.has_a_reward:
            yield f"distill.{key} chooses responses by their rewards, and distill.env has no reward"
