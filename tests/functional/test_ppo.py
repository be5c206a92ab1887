"""Whole PPO runs of a tiny model in this process."""

from statistics import fmean, pvariance

import pytest
import torch
import transformers

from nemo_rl import UserError, export, train
from nemo_rl.algorithms.ppo import ValueLoss
from nemo_rl.data.template import Template
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.rl.run import PPORun
from tests.support.models import load_plain, save_tiny_model
from tests.support.runs import read_rows, say, untimed, weights_of


def test_ppo_learns_and_its_critic_follows_the_returns(stage, capsys, monkeypatch):
    seen, original = [], PPORun.critic_minibatches
    monkeypatch.setattr(PPORun, "critic_minibatches", lambda s, batch: seen.append(batch) or original(s, batch))
    options = ["ppo.max_num_steps=14", "ppo.learning_rate=5e-3", "ppo.value_learning_rate=3e-3"]
    steps = train(stage("ppo", *options, "ppo.num_generations_per_prompt=8", "ppo.critic.global_batch_size=6")).metrics[
        1:
    ]
    assert fmean(s["train/reward"] for s in steps[-3:]) > fmean(s["train/reward"] for s in steps[:3]) + 0.3
    assert steps[0]["train/explained_variance"] == 0
    values, returns = (seen[5].trained_only()[name].tolist() for name in ("values", "returns"))
    errors = [a - b for a, b in zip(returns, values, strict=True)]
    assert steps[5]["train/explained_variance"] == pytest.approx(1 - pvariance(errors) / pvariance(returns), abs=1e-5)
    assert steps[-1]["train/value_mean"] == pytest.approx(steps[-1]["train/reward"], abs=0.25)
    assert "notice" not in capsys.readouterr().out


def test_the_critic_warms_up_alone_with_its_own_batches_and_rate(stage, tiny_model, monkeypatch):
    updates, original = [], Policy.train

    def recording(self, batch, loss):
        updates.append((isinstance(loss, ValueLoss), len(batch), self.learning_rate))
        return original(self, batch, loss)

    monkeypatch.setattr(Policy, "train", recording)
    critic = "ppo.critic={global_batch_size: 6, num_epochs_per_step: 2, warmup_steps: 2, learning_rate: 0.5}"
    first = train(stage("ppo", critic, "ppo.critic_warmup=1", "ppo.max_num_steps=1"))
    assert torch.equal(weights_of(first.checkpoint)["model.norm.weight"], load_plain(tiny_model()).model.norm.weight)
    train(stage("ppo", critic, "ppo.critic_warmup=1"))
    assert updates == [(True, 6, 0.25)] * 4 + [(True, 6, 0.5)] * 4 + [(False, 12, 1e-3)]


@pytest.mark.parametrize("options", [[], ["policy.lora.rank=2", "ppo.critic.lora.rank=2"]], ids=["full", "lora"])
def test_a_run_stopped_at_every_step_equals_an_unbroken_one_bit_for_bit(stage, tmp_path, options):
    options = [*options, "ppo.kl_reward={coeff: 0.5, target: 0.1, horizon: 12}", "ppo.advantage.lam=0.9"]
    options += ["ppo.val_period=1", "ppo.global_batch_size=6", "ppo.value_learning_rate=1e-3", "ppo.critic_warmup=1"]
    unbroken = train(stage("ppo", *options, "ppo.max_num_steps=4", f"logger.log_dir={tmp_path}/whole"))
    for steps in range(1, 5):
        resumed = train(stage("ppo", *options, f"ppo.max_num_steps={steps}"))
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    assert [row["train/reward_kl_coeff"] for row in resumed.metrics[1:3]] == pytest.approx([0.5, 0.4])
    assert resumed.metrics[-1]["train/reward_kl"] != 0
    torch.testing.assert_close(weights_of(resumed.checkpoint), weights_of(unbroken.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_reward_model_scores_with_its_own_tokenizer_and_template(stage, tmp_path, tiny_model, algorithm):
    rm = train(
        stage("rm", f"policy.model_name={tiny_model('qwen3')}", "policy.chat_template=qwen", "policy.lora.rank=2")
    )
    result = train(stage(algorithm, f"{algorithm}.env.reward=model:{rm.log_dir}", f"{algorithm}.val_period=1"))
    out = export(rm.checkpoint, tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for row in read_rows(result.log_dir / "rollouts/step_2.jsonl"):
        prompt = row["prompt"].removeprefix("<bos><user>").removesuffix("<eos><assistant>")
        response = Template(tokenizer).escape_special_tokens(
            row["response"]
        )  # the policy's special tokens are shown as text
        chat = tokenizer.apply_chat_template([say("user", prompt), say("assistant", response)], return_tensors="pt")
        assert row["reward"] == pytest.approx(model(**chat).logits.item(), rel=1e-3, abs=1e-6)
    assert "val/accuracy" not in result.metrics[-1]


def test_a_critic_starts_from_a_reward_model_but_not_from_another_vocabulary(stage, tmp_path, tiny_model):
    rm = train(stage("rm", f"policy.model_name={tiny_model('qwen3')}"))
    assert train(stage("ppo", f"ppo.critic.model_name={rm.log_dir}")).metrics[1]["train/value_mean"] != 0
    other = save_tiny_model(tmp_path / "other")
    file = tmp_path / "other/tokenizer.json"
    file.write_text(file.read_text().replace('"z"', '"Z"'))
    with pytest.raises(UserError, match="another vocabulary"):
        train(stage("ppo", f"ppo.critic.model_name={other}"))
