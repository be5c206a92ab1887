"""The stages one after another, and each on two workers."""

import json
import math
import os
from unittest.mock import patch

import pytest
import torch

from nemo_rl import evaluate, train
from nemo_rl.cli import main
from nemo_rl.cpu_kernels import vllm_settings
from tests.support.models import load_plain
from tests.support.runs import read_rows, stage_overrides, untimed, weights_of

LORA = ["policy.lora.rank=2", "policy.chat_template=chatml"]


def test_from_sft_through_dpo_rm_and_ppo_to_an_evaluated_export(tmp_path, tiny_model):
    def run(algorithm, model, *more):
        assert main([algorithm, *stage_overrides(algorithm, tmp_path, model), *more]) == 0
        return read_rows(tmp_path / algorithm / "metrics.jsonl")

    sft = run("sft", tiny_model(), *LORA, "sft.max_num_steps=10", "sft.learning_rate=1e-2")
    assert sft[-1]["val/loss"] < sft[0]["val/loss"]
    dpo = run("dpo", tmp_path / "sft")
    assert dpo[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert run("rm", tmp_path / "sft", "rm.max_num_steps=24")[-1]["val/accuracy"] == 1
    assert main(["export", str(tmp_path / "rm"), str(tmp_path / "judge")]) == 0
    reward = f"env.reward=model:{tmp_path}/judge"
    options = [
        f"ppo.{reward}",
        f"ppo.critic.model_name={tmp_path}/rm",
        "ppo.kl_reward.coeff=0.01",
        "ppo.max_num_steps=10",
    ]
    ppo = run("ppo", tmp_path / "dpo", *options, "ppo.num_generations_per_prompt=8")
    assert ppo[-1]["val/reward"] > ppo[0]["val/reward"]
    assert main(["export", str(tmp_path / "ppo"), str(tmp_path / "final")]) == 0
    (evaluation,) = run("eval", tmp_path / "final", f"eval.{reward}", f"eval.dataset_name={tmp_path}/val.jsonl")
    assert evaluation["val/reward"] == pytest.approx(ppo[-1]["val/reward"], rel=1e-5)
    assert load_plain(tmp_path / "final").config.vocab_size == 66


@pytest.mark.parametrize(
    ("algorithm", "options", "layout"),
    [
        ("sft", [*LORA, "sft.global_batch_size=5"], []),  # the last step has one row, so a rank is idle
        ("dpo", ["dpo.global_batch_size=5", "dpo.sft_loss_weight=0.1"], []),
        ("rm", ["rm.global_batch_size=5", *LORA], []),
        ("ppo", ["ppo.kl_reward.coeff=0.1", "ppo.value_learning_rate=1e-3", "ppo.critic.adam_eps=1e-3", *LORA], []),
        ("ppo", ["ppo.critic.adam_eps=1e-3"], ["cluster.workers_per_node=1", "ppo.critic.cluster.workers_per_node=2"]),
    ],
    ids=["sft", "dpo", "rm", "ppo", "ppo with a critic apart"],
)
@pytest.mark.slow_except("[sft]")
def test_two_workers_resume_from_one_and_give_its_result(stage, tmp_path, algorithm, options, layout):
    options = [*options, f"{algorithm}.adam_eps=1e-3", f"{algorithm}.val_period=1", f"{algorithm}.max_num_steps=4"]
    alone = train(stage(algorithm, *options, f"logger.log_dir={tmp_path}/alone"))
    train(stage(algorithm, *options, f"{algorithm}.max_num_steps=1"))
    together = train(stage(algorithm, *options, "cluster.workers_per_node=2", *layout))
    for ours, theirs in zip(untimed(together.metrics), untimed(alone.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights_of(together.checkpoint), weights_of(alone.checkpoint), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_lora_in_bf16_on_two_workers_resumes_exactly(stage, tmp_path):
    options = [*LORA, "policy.precision=bf16", "policy.gradient_checkpointing=true", "cluster.workers_per_node=2"]
    whole = train(stage("dpo", *options, "checkpoint.save_freq=1"))
    start = f"checkpoint.resume={whole.checkpoint.with_name('step_1')}"
    again = train(stage("dpo", *options, start, f"logger.log_dir={tmp_path}/again"))
    assert untimed(again.metrics) == untimed(whole.metrics[2:])
    assert whole.metrics[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-7) != whole.metrics[2]["train/loss"]


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_samples_from_a_checkpoint_with_an_adapter_and_new_tokens(stage, tmp_path):
    sft = train(stage("sft", *LORA, "sft.max_num_steps=20", "sft.learning_rate=2e-2"))
    options = [f"policy.model_name={sft.log_dir}", "eval.metrics=[exact_match]", "generation.max_new_tokens=12"]
    evaluate(stage("eval", *options))
    builtin = read_rows(tmp_path / "eval/validation/step_0.jsonl")
    with patch.dict(os.environ, vllm_settings.ENVIRONMENT):
        evaluate(
            stage(
                "eval", *options, "generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"
            )
        )
    assert read_rows(tmp_path / "eval/validation/step_0.jsonl") == builtin
