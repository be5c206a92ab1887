"""A critic and a teacher read the policy's tokens, and may share its layout. These are the checks that they can."""

from dataclasses import replace
from functools import partial

from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.layout import check_layout
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.runtime.plan.model import ModelPlan, check_recipe, pin_input
from nemo_rl.runtime.plan.model_specs import Role, recipes_for
from nemo_rl.runtime.plan.placement import Placement


def checked_recipes(config: RunConfig, model: ModelPlan, policy: Recipe) -> dict[str, Recipe]:
    """Return each role's recipe, with the tokens that a critic or a teacher lacks added to it."""
    recipes = recipes_for(config, policy, partial(pin_input, config))
    if critic := recipes.get("critic"):
        own = config.ppo.critic.model_name
        recipes["critic"] = replace(critic, new_tokens=_missing_tokens(critic, model)) if own else critic
        _check_context(recipes["critic"], model)
    if teacher := recipes.get("teacher"):
        recipes["teacher"] = _knowing_all_tokens(teacher, model)
        _check_context(recipes["teacher"], model)
    return recipes


def check_critic_and_teacher(config: RunConfig, model: ModelPlan, roles: dict[str, Role], shapes: Placement) -> None:
    """Refuse a layout that does not fit the critic, or a teacher whose whole distribution is needed."""
    if critic := roles.get("critic"):
        _check_critic_layout(config, critic.spec, shapes[critic.home])
    if "teacher" in roles and config.distill.teacher.estimator == "full":
        _check_exact_teacher(roles["teacher"].spec, model, shapes["policy"])


def _missing_tokens(recipe: Recipe, policy: ModelPlan) -> tuple[int, ...]:
    """The two must agree on all but those that were added at the end."""
    ours, theirs = policy.template.tokenizer.get_vocab(), load_tokenizer(recipe.name, recipe.key).get_vocab()
    missing = {ours[token] for token in ours if theirs.get(token) != ours[token]}
    if not missing <= set(policy.template.tokenizer.added_tokens_decoder) - set(theirs.values()):
        raise UserError(f"{recipe.key}: {recipe.label} has another vocabulary than the policy, whose tokens it reads")
    return tuple(sorted(missing))


def _knowing_all_tokens(teacher: Recipe, policy: ModelPlan) -> Recipe:
    if missing := _missing_tokens(teacher, policy):
        names = ", ".join(policy.template.tokenizer.convert_ids_to_tokens(list(missing[:5])))
        raise UserError(f"{teacher.key}: {teacher.name} has never seen the policy's {names}, so it cannot teach them")
    # The policy can sample the rows that only pad its vocabulary.
    ours, theirs = policy.config.get_text_config().vocab_size, teacher.config().get_text_config().vocab_size
    return replace(teacher, new_tokens=tuple(range(theirs, ours)))


def _check_context(recipe: Recipe, policy: ModelPlan) -> None:
    context = getattr(check_recipe(recipe).get_text_config(), "max_position_embeddings", None)
    if context and context < policy.max_seq_len:
        raise UserError(f"{recipe.key}: its context has {context} tokens, so set policy.max_seq_len to at most that")


def _check_critic_layout(config: RunConfig, spec: ModelSpec, shape: ClusterShape) -> None:
    own, policy, is_apart = config.ppo.critic.layout, config.policy.layout, config.ppo.critic.cluster.is_set
    if own.is_default and not is_apart:
        return _check_borrowed_layout(spec, shape, "Set one under ppo.critic.")
    if own.backend == policy.backend == "megatron" and own.sizes != policy.sizes and not is_apart:
        raise UserError("ppo.critic.megatron_cfg: other sizes than the policy's need devices in ppo.critic.cluster")
    check_layout(spec, shape, "ppo.critic")


def _check_exact_teacher(spec: ModelSpec, policy: ModelPlan, shape: ClusterShape) -> None:
    advice = "distill.teacher.estimator=k1 needs no common layout."
    _check_borrowed_layout(spec, shape, advice)
    ours, theirs = (config.get_text_config().vocab_size for config in (policy.config, spec.recipe.config()))
    if spec.layout.sizes.tensor > 1 and ours != theirs:
        raise UserError(
            f"{spec.recipe.key}: tensor parallelism would split its {theirs} logits otherwise than the policy's "
            f"{ours}. {advice}"
        )


def _check_borrowed_layout(spec: ModelSpec, shape: ClusterShape, advice: str) -> None:
    try:
        check_layout(spec, shape, "policy")
    except UserError as error:
        role = spec.recipe.section.rpartition(".")[2]
        raise UserError(f"{spec.recipe.key}: the policy's layout does not fit the {role}. {advice}\n{error}") from error
