"""The model that predicts each token's return."""

from dataclasses import dataclass, replace

from nemo_rl.algorithms.preflight import ModelPlan, check_recipe, pin_input, plan_budget, trained_spec
from nemo_rl.algorithms.run import Run
from nemo_rl.algorithms.schedule import minibatches
from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, combine
from nemo_rl.models.policy.interface import Loss, ModelSpec
from nemo_rl.models.policy.layout import check_layout
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.seeds import derive_seed

_KEY = "ppo.critic.model_name"


@dataclass(frozen=True)
class CriticPlan:
    spec: ModelSpec
    budget: Budget


def plan_critic(config: RunConfig, policy: ModelPlan, shape: ClusterShape) -> CriticPlan:
    options = config.ppo.critic
    name = pin_input(config, options.model_name, _KEY) if options.model_name else policy.recipe.name
    new_tokens = _missing_tokens(name, policy) if options.model_name else policy.recipe.new_tokens
    overrides = ({} if options.model_name else policy.recipe.overrides) | options.hf_config_overrides
    recipe = Recipe(name, _KEY, "scalar", new_tokens, options.lora, derive_seed(config.seed, "critic"), (), overrides)
    context = getattr(check_recipe(recipe).get_text_config(), "max_position_embeddings", None)
    if context and context < policy.max_seq_len:
        raise UserError(f"{_KEY}: its context has {context} tokens, so set policy.max_seq_len to at most that")
    spec = trained_spec(ModelSpec(recipe, config.policy.precision, layout=options.layout), options, options)
    return CriticPlan(_laid_out(config, spec, shape), plan_budget(options, options.micro_batch_size, shape))


def _laid_out(config: RunConfig, spec: ModelSpec, shape: ClusterShape) -> ModelSpec:
    """On the policy's devices it has the policy's layout, unless it has set its own."""
    own, policy, has_own_devices = spec.layout, config.policy.layout, config.ppo.critic.cluster.is_set
    if own.is_default and not has_own_devices:
        spec = replace(spec, layout=policy)
        try:
            check_layout(spec, shape, "policy")
        except UserError as error:
            advice = "Set one under ppo.critic."
            raise UserError(f"{_KEY}: the policy's layout does not fit the critic. {advice}\n{error}") from error
        return spec
    if own.backend == policy.backend == "megatron" and own.sizes != policy.sizes and not has_own_devices:
        raise UserError("ppo.critic.megatron_cfg: other sizes than the policy's need devices in ppo.critic.cluster")
    check_layout(spec, shape, "ppo.critic")
    return spec


def _missing_tokens(name: str, policy: ModelPlan) -> tuple[int, ...]:
    """The critic reads the policy's tokens, so the two must agree on all but those that were added at the end."""
    ours, theirs = policy.template.tokenizer.get_vocab(), load_tokenizer(name, _KEY).get_vocab()
    missing = {ours[token] for token in ours if theirs.get(token) != ours[token]}
    if not missing <= set(policy.template.tokenizer.added_tokens_decoder) - set(theirs.values()):
        raise UserError(f"{_KEY}: {name} has another vocabulary than the policy, whose tokens the critic reads")
    return tuple(sorted(missing))


@dataclass(frozen=True)
class Critic:
    model: Policy
    loss: Loss
    config: RunConfig

    def annotate(self, batch: Batch) -> Batch:
        return batch.with_columns(**self.model.forward(batch, "values"))

    def train(self, batch: Batch, step: int, run: Run) -> Metrics:
        options = self.config.ppo.critic
        rate = run.learning_rate(self.config.ppo.value_learning_rate, options, step)
        size, seed = options.global_batch_size or len(batch), derive_seed(self.config.seed, "critic updates", step)
        updates = minibatches(batch, size, options.num_epochs_per_step, seed)
        results = combine(self.model.train(batch.select(samples), self.loss, rate) for samples in updates)
        del results["skipped_samples"]
        values, returns = (batch[name][batch["trained"]] for name in ("values", "returns"))
        metrics = {
            f"value_{k}": v for k, v in (results | {"learning_rate": rate, "mean": float(values.mean())}).items()
        }
        if variance := float(returns.var(correction=0)):  # else there is none to explain
            metrics["explained_variance"] = 1 - float((returns - values).var(correction=0)) / variance
        return metrics
