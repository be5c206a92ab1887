"""A user's own loss in SFT, DPO and reward models."""

import pytest

from nemo_rl import UserError, train

LOSSES = """
import torch
import torch.nn.functional as F

def sft(logprobs, reference_logprobs, scale: float):
    return {"loss": -scale * logprobs, "drift": logprobs - reference_logprobs}

def dpo(chosen_logprobs, rejected_logprobs, reference_chosen_logprobs, reference_rejected_logprobs, beta, scale: float):
    margin = chosen_logprobs - reference_chosen_logprobs - rejected_logprobs + reference_rejected_logprobs
    return -scale * F.logsigmoid(beta * margin)

def rm(chosen_scores, rejected_scores, scale: float):
    return -scale * F.logsigmoid(chosen_scores - rejected_scores)

def averaged(chosen_logprobs):
    return chosen_logprobs.mean()

def constant(chosen_lengths):
    return chosen_lengths
"""


@pytest.fixture
def losses(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    return tmp_path / "losses.py"


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "rm"])
def test_twice_the_usual_loss_gives_twice_its_value_and_gradient(stage, losses, tmp_path, algorithm):
    own = [f"{algorithm}.loss.name={losses}:{algorithm}", f"{algorithm}.loss.kwargs.scale=2"]
    doubled = train(stage(algorithm, *own)).metrics
    usual = train(stage(algorithm, f"logger.log_dir={tmp_path}/usual")).metrics
    for step, key in [(0, "val/loss"), (1, "train/loss"), (1, "train/grad_norm"), (2, "train/loss")]:
        assert doubled[step][key] == pytest.approx(2 * usual[step][key], rel=1e-3)
    if algorithm == "sft":
        assert doubled[1]["train/terms/drift"] == pytest.approx(0, abs=1e-6)
        assert doubled[2]["train/terms/drift"] > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["dpo.loss.name={}:averaged"], "a value for each of the 4 pairs"),
        (["dpo.loss.name={}:constant"], "without a gradient"),
        (["dpo.loss.name={}:rm"], "chosen_scores"),
        (["dpo.loss.name={}:dpo", "dpo.preference_loss=ipo"], "takes the place of preference_loss"),
        (["dpo.loss.kwargs.scale=2"], "names none"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(stage, losses, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(stage("dpo", *(option.format(losses) for option in options)))
    assert not (tmp_path / "dpo").exists()
