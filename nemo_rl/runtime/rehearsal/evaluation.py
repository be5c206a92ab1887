"""The rehearsal of an evaluation in one layout."""

from dataclasses import replace

from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.models.recipe import Recipe
from nemo_rl.rollouts.episode import Episode, batch_from_episodes
from nemo_rl.runtime.evaluate import evaluate_episodes
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.comparing import compare_outputs
from nemo_rl.runtime.rehearsal.plain import PlainModel
from nemo_rl.runtime.rehearsal.random_model import SmallModel


def rehearse_evaluation(config: RunConfig, policy: SmallModel, checklist: Checklist, label: str) -> None:
    """Run the shrunken evaluation and check it. `label` follows the name of each check."""
    with checklist.required(f"evaluation{label}"):
        _, episodes = evaluate_episodes(config)
        recipe = replace(plan_model(config).recipe, lora=LoraConfig())  # which an evaluation ignores
    checklist.add_pass(f"evaluation{label}", f"{len(episodes)} responses were sampled, saved and scored.")
    checklist.verify(f"engine{label}", _check_engine, config, policy, recipe, episodes)


def _check_engine(config: RunConfig, policy: SmallModel, recipe: Recipe, episodes: list[Episode]) -> str:
    temperature = config.generation.temperature
    batch = batch_from_episodes(episodes)
    plain = PlainModel.before_training(policy.unquantized, recipe, temperature)
    expected = plain.outputs(batch, ["logprobs"])["logprobs"]
    engine = f"the {config.generation.backend} engine"
    difference = f"the log-probs of {engine} differ from transformers'"
    error = compare_outputs(batch.trained_only()["sampler_logprobs"], expected, difference, temperature)
    return f"the log-probs of {engine} are within {error:.0e} of transformers'."
