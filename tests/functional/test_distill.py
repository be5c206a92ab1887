"""Distillation's first gradient against plain transformers, and whole runs."""

import pytest
import torch

from nemo_rl import UserError, train
from nemo_rl.models.policy.policy import Policy
from tests.support.models import VOCAB, load_plain, save_tiny_model


@pytest.fixture
def distill(stage, tiny_model):
    teacher = tiny_model("qwen3", hidden_size=48, initializer_range=0.2)
    run = lambda *own: train(stage("distill", f"distill.teacher.model_name={teacher}", *own))  # noqa: E731
    return run, load_plain(tiny_model()), load_plain(teacher)


@pytest.mark.parametrize("estimator", ["k1", "full"])
def test_the_teacher_s_term_beside_a_reward(distill, estimator, monkeypatch):
    (run, student, teacher), seen, original = distill, [], Policy.train
    monkeypatch.setattr(Policy, "train", lambda self, batch, *rest: seen.append(batch) or original(self, batch, *rest))
    first = run(f"distill.teacher={{estimator: {estimator}, coeff: 0.7}}", "distill.max_num_steps=1").metrics[1]
    losses, gaps = [], []
    for tokens, trained, advantages in zip(*map(seen[0].split, ("tokens", "trained", "advantages")), strict=True):
        ours, theirs = (m(tokens[None]).logits[0, :-1][trained[1:]].log_softmax(-1) for m in (student, teacher))
        own, taught = (each.gather(1, tokens[trained, None])[:, 0] for each in (ours, theirs.detach()))
        if estimator == "k1":
            gaps.append((own - taught).detach())
            losses.append(-(advantages[trained] - 0.7 * gaps[-1]) * own)
        else:
            gaps.append((ours.exp() * (ours - theirs.detach())).sum(-1))
            losses.append(-advantages[trained] * own + 0.7 * gaps[-1])
    torch.cat(losses).mean().backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in student.parameters()])
    assert seen[0]["advantages"].any()
    assert first["train/teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)
    assert first["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("estimator", ["k1", "full"])
def test_the_student_nears_the_teacher_without_a_reward(distill, stage, estimator, capsys):
    teacher = train(stage("sft", "sft={max_num_steps: 12, learning_rate: 1e-2}")).log_dir
    capsys.readouterr()
    options = ["distill.env={reward: null, num_workers: 2}", "distill.max_num_steps=12", "distill.learning_rate=1e-2"]
    options += ["distill.num_generations_per_prompt=16", "checkpoint.save_best=true"]
    result = distill[0](*options, f"distill.teacher={{model_name: {teacher}, estimator: {estimator}}}")
    assert result.metrics[-1]["val/teacher_kl"] < 0.5 * result.metrics[0]["val/teacher_kl"]
    assert result.metrics[-1]["train/teacher_kl"] < 0.5 * result.metrics[1]["train/teacher_kl"]
    assert result.best and "val/accuracy" not in result.metrics[-1]
    printed = capsys.readouterr().out
    assert "no effect" not in printed and "all equal" not in printed.lower()


@pytest.mark.parametrize("padded", ["policy.model_name", "distill.teacher.model_name"])
def test_either_model_may_pad_its_vocabulary_further(distill, tiny_model, padded):
    result = distill[0](f"{padded}={tiny_model(vocab_size=VOCAB + 30)}", "distill.teacher.estimator=full")
    assert 0 < result.metrics[-1]["train/teacher_kl"] < 10


def test_a_teacher_needs_the_student_s_tokens(distill, tmp_path):
    other = save_tiny_model(tmp_path / "other")
    file = tmp_path / "other/tokenizer.json"
    file.write_text(file.read_text().replace('"z"', '"Z"'))
    with pytest.raises(UserError, match="another vocabulary"):
        distill[0](f"distill.teacher.model_name={other}")
    with pytest.raises(UserError, match="never seen the policy's <think>"):
        distill[0]("policy.special_tokens=['<think>']")
