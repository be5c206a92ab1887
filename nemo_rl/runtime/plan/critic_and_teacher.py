"""Checks that a critic or a teacher can read the policy's tokens, and can share its layout where it has to."""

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


def checked_recipes(config: RunConfig, model: ModelPlan, policy: Recipe, *, with_reference: bool) -> dict[str, Recipe]:
    """Return each role's recipe, with the tokens that a critic or a teacher lacks added to it."""
    recipes = recipes_for(config, policy, partial(pin_input, config), with_reference=with_reference)
    if critic := recipes.get("critic"):
        if config.ppo.critic.model_name:  # otherwise it starts from the policy, and has the same tokens
            recipes["critic"] = replace(critic, new_tokens=_missing_tokens(critic, model))
        _check_context(recipes["critic"], model)
    if config.teacher:
        if config.teacher.model_name:  # otherwise it is the policy's initial model
            recipes["teacher"] = _padded_teacher(recipes["teacher"], model)
        _check_context(recipes["teacher"], model)
    return recipes


def check_critic_and_teacher(config: RunConfig, model: ModelPlan, roles: dict[str, Role], shapes: Placement) -> None:
    """Refuse a layout that does not fit the critic, or a teacher whose whole distribution is needed."""
    if critic := roles.get("critic"):
        _check_critic_layout(config, critic.spec, shapes[critic.home])
    if config.teacher and config.teacher.is_exact:
        _check_exact_teacher(roles["teacher"].spec, model, shapes["policy"])


def _missing_tokens(recipe: Recipe, policy: ModelPlan) -> tuple[int, ...]:
    """Return the ids of the policy's added tokens that another model lacks. Any other difference is refused."""
    tokenizer = policy.template.tokenizer
    policy_vocab = tokenizer.get_vocab()
    other_vocab = load_tokenizer(recipe.name, recipe.key).get_vocab()
    missing = {token_id for token, token_id in policy_vocab.items() if other_vocab.get(token) != token_id}
    can_be_added = set(tokenizer.added_tokens_decoder) - set(other_vocab.values())
    if not missing <= can_be_added:
        raise UserError(f"{recipe.key}: {recipe.label} has another vocabulary than the policy, whose tokens it reads")
    return tuple(sorted(missing))


def _padded_teacher(teacher: Recipe, policy: ModelPlan) -> Recipe:
    """Pad the teacher's vocabulary to the policy's size. A teacher that lacks real tokens is refused."""
    if missing := _missing_tokens(teacher, policy):
        names = ", ".join(policy.template.tokenizer.convert_ids_to_tokens(list(missing[:5])))
        raise UserError(f"{teacher.key}: {teacher.name} has never seen the policy's {names}, so it cannot teach them")
    # The policy can sample the rows that only pad its vocabulary.
    policy_size = policy.config.get_text_config().vocab_size
    teacher_size = teacher.config().get_text_config().vocab_size
    return replace(teacher, new_tokens=tuple(range(teacher_size, policy_size)))


def _check_context(recipe: Recipe, policy: ModelPlan) -> None:
    context = getattr(check_recipe(recipe).get_text_config(), "max_position_embeddings", None)
    if context and context < policy.max_seq_len:
        raise UserError(f"{recipe.key}: its context has {context} tokens, so set policy.max_seq_len to at most that")


def check_shared_megatron(config: RunConfig) -> None:
    """Refuse a critic and a policy that share devices and Megatron's process groups, and differ in their sizes."""
    critic = config.ppo.critic.layout
    policy = config.policy.layout
    is_colocated = not config.ppo.critic.cluster.is_set
    if is_colocated and critic.backend == policy.backend == "megatron" and critic.sizes != policy.sizes:
        raise UserError("ppo.critic.megatron_cfg: other sizes than the policy's need devices in ppo.critic.cluster")


def _check_critic_layout(config: RunConfig, spec: ModelSpec, shape: ClusterShape) -> None:
    if config.ppo.critic.layout.is_default and not config.ppo.critic.cluster.is_set:
        _check_borrowed_layout(spec, shape, "Set one under ppo.critic.")
        return
    check_shared_megatron(config)
    check_layout(spec, shape, "ppo.critic")


def _check_exact_teacher(spec: ModelSpec, policy: ModelPlan, shape: ClusterShape) -> None:
    """Check that the teacher's logits are split over the workers as the policy's are, which the full KL needs."""
    advice = "`nemo-rl distill` with distill.teacher.estimator=k1 needs no common layout."
    _check_borrowed_layout(spec, shape, advice)
    policy_size = policy.config.get_text_config().vocab_size
    teacher_size = spec.recipe.config().get_text_config().vocab_size
    if spec.layout.sizes.tensor > 1 and policy_size != teacher_size:
        raise UserError(
            f"{spec.recipe.key}: tensor parallelism would split its {teacher_size} logits otherwise than the policy's "
            f"{policy_size}. {advice}"
        )


def _check_borrowed_layout(spec: ModelSpec, shape: ClusterShape, advice: str) -> None:
    """Check that the policy's layout also fits another model, and add `advice` to the error if it does not."""
    try:
        check_layout(spec, shape, "policy")
    except UserError as error:
        role = spec.recipe.section.rpartition(".")[2]
        raise UserError(f"{spec.recipe.key}: the policy's layout does not fit the {role}. {advice}\n{error}") from error
