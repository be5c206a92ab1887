"""Distillation's first gradient against plain transformers, and whole runs."""

import re
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import torch
import transformers

from nemo_rl import UserError, load_config, main, start, train
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.trainer import Trainer
from nemo_rl.rollouts.episode import batch_from_episodes
from nemo_rl.rollouts.shaping import Shaping
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from tests.support.divergences import plain_divergence
from tests.support.models import TEMPLATE, VOCAB, load_plain, save_tiny_model
from tests.support.runs import demonstrations, say, stage_overrides, write_rows
from tests.support.vision import picture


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


def test_with_no_advantage_a_reward_is_logged_and_changes_nothing(distill, stage, tmp_path):
    run, _, _ = distill
    logged = run("distill.advantage.name=none", "distill.max_num_steps=1", f"logger.log_dir={tmp_path}/a").metrics[1]
    without = run("distill.env.reward=null", "distill.max_num_steps=1", f"logger.log_dir={tmp_path}/b").metrics[1]
    assert logged["train/reward_std"] > 0 and "train/reward" not in without
    assert logged["train/grad_norm"] == pytest.approx(without["train/grad_norm"], rel=1e-6)
    with pytest.raises(UserError, match="none learns nothing from rewards"):
        stage("grpo", "grpo.advantage.name=none")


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


def test_a_fault_s_advantage_counts_without_a_reward_and_is_not_said_to_be_unused(stage, tiny_model, capsys):
    options = [f"distill.teacher={{model_name: {tiny_model()}, estimator: full}}", "distill.env.reward=null"]
    options += ["distill={shaping: {advantage_if: {no_answer: -5}}, advantage: {min: -2}}"]
    with start(stage("distill", *options)) as run:
        for _ in run.steps(1):
            episodes = [replace(each, faults=(frozenset(["no_answer"]),)) for each in run.generate(["1 + 1?"])]
            shaped = Shaping(run.options.shaping, max_new_tokens=6, max_seq_len=64)(episodes)
            batch = run.estimator(batch_from_episodes(shaped))
    assert set(batch.trained_only()["advantages"].tolist()) == {-2}
    assert not re.search(r"(shaping|advantage)\S* has no effect", "".join(capsys.readouterr()))


HINT = "'{prompt} It is {answer}, {{truly}}.'"


def logits_of(model, tokenizer, question, response):
    """Return transformers' logits for a response's tokens, behind a user's message."""
    prompt = tokenizer.apply_chat_template([say("user", question)], add_generation_prompt=True)["input_ids"]
    return model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]


def gradient_norm(loss, model):
    loss.backward()
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


@pytest.mark.parametrize("options", ["estimator: k1", "divergence: js", "divergence: forward_kl, top_k: 4"])
def test_a_model_teaches_itself_with_a_hint(stage, tiny_model, options):
    folder = tiny_model(initializer_range=0.2)
    teacher = f"distill.teacher={{hint: {HINT}, {options}}}"
    config = stage(
        "distill", f"policy.model_name={folder}", teacher, "distill={env: {reward: null}, micro_batch_size: 2}"
    )
    with start(config) as run:
        for _ in run.steps(1):
            batch = run.add_advantages(run.add_logprobs(run.sample(), run.loss), run.estimator)
            run.state["batch"] = batch
            metrics = run.policy.train(batch.select(range(len(batch))[::-1]), run.loss)
            episodes = run.episodes
    assert run.history[0]["val/teacher_kl"] > 0.01

    student, frozen = load_plain(folder), load_plain(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours, theirs = [], []
    for episode in episodes:
        question, response = episode.task.question, episode.tokens.tolist()
        ours.append(logits_of(student, tokenizer, question, response))
        theirs.append(logits_of(frozen, tokenizer, f"{question} It is {episode.task.answer}, {{truly}}.", response))
    ours, theirs = torch.cat(ours), torch.cat(theirs).detach()
    if options == "estimator: k1":
        sampled = torch.tensor([token for episode in episodes for token in episode.tokens.tolist()])
        own, taught = (torch.distributions.Categorical(logits=each).log_prob(sampled) for each in (ours, theirs))
        gaps = (own - taught).detach()
        loss = (gaps * own).mean()
    else:
        gaps = plain_divergence(Divergence.from_config(config.teacher), ours, theirs)
        loss = gaps.mean()
    assert metrics["teacher_kl"] == pytest.approx(gaps.mean().item(), rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(gradient_norm(loss, student), rel=1e-4)

    with start(config) as resumed:
        assert list(resumed.state["batch"].hints) == list(batch.hints)


@pytest.mark.parametrize(("algorithm", "options"), [("distill", "estimator: k1"), ("sft", "divergence: reverse_kl")])
def test_under_lora_the_policy_s_base_is_the_teacher(stage, tiny_model, hinted, algorithm, options, monkeypatch):
    """It loads no second model, and learns what it does from the same model as a teacher of its own."""
    loaded, load = [], Policy.__init__
    monkeypatch.setattr(Policy, "__init__", lambda self, *given: loaded.append(given[1]) or load(self, *given))
    folder = tiny_model(initializer_range=0.2)
    common = hinted(with_answers("this")) if algorithm == "sft" else ["distill.env.reward=null"]
    common += [f"policy.model_name={folder}", "policy.lora.rank=2", "checkpoint.resume=never", "logger.report=false"]
    common += [f"{algorithm}={{max_num_steps: 3, learning_rate: 0.02, teacher: {{hint: {HINT}, {options}}}}}"]
    own = train(stage(algorithm, *common))
    assert loaded == ["policy"]
    apart = train(stage(algorithm, *common, f"{algorithm}.teacher.model_name={folder}"))
    assert loaded == ["policy", "policy", "teacher"]
    for key in ("train/teacher_kl", "train/grad_norm"):
        ours, expected = ([row[key] for row in result.metrics if key in row] for result in (own, apart))
        assert ours == pytest.approx(expected, rel=1e-4) and len(set(ours)) == 3


def test_hints_count_in_a_micro_batch_and_in_the_plan(stage, hinted, monkeypatch):
    sizes, record = [], Trainer.record_reference_states
    plans, settle = [], MemoryPlanner.settle

    def measure(self, micro_batches, *rest):
        sizes.extend(batch.num_tokens for batch, _ in micro_batches)
        record(self, micro_batches, *rest)

    monkeypatch.setattr(Trainer, "record_reference_states", measure)
    monkeypatch.setattr(MemoryPlanner, "settle", lambda self, homes: plans.append(self.plan) or settle(self, homes))
    rows = [row | {"answer": str(index) * (40 + index)} for index, row in enumerate(demonstrations(4))]
    with start(stage("sft", *hinted(rows), "policy.max_tokens_per_micro_batch=100")) as run:
        for _ in run.steps():
            batch = run.next_batch()
            run.policy.train(batch, run.loss)
        added = len(run.tokenizer.encode(f" It is {rows[-1]['answer']}, {{truly}}.", add_special_tokens=False))
    assert batch.num_tokens <= 100 < sum(sizes) and max(sizes) <= 100
    (plan,) = plans
    assert [plan.longest_read(role) - plan.sample_length for role in plan.roles] == [0, added]


@pytest.mark.parametrize("hint", ["null", HINT])
def test_sft_learns_a_teacher_s_distributions(stage, tiny_model, tmp_path, hint, capsys):
    folder = tiny_model("qwen3", hidden_size=48, initializer_range=0.2)
    rows = [row | {"answer": f"about {index}"} for index, row in enumerate(demonstrations(4))]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    options = f"model_name: {folder}, hint: {hint}, temperature: 2, coeff: 0.7, sft_loss_weight: 0.3"
    config = stage("sft", f"sft.teacher={{{options}}}", f"data={{dataset_name: {file}, val_dataset_name: null}}")
    with start(config) as run:
        for _ in run.steps(1):
            batch = run.batch_from_rows(rows)
            metrics = run.policy.train(run.next_batch(), run.loss)
    assert ("are not used: answer" in "".join(capsys.readouterr())) == (hint == "null")

    student, teacher = load_plain(tiny_model()), load_plain(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    ours, theirs = [], []
    for row, response in zip(rows, batch.trained_only().split("tokens"), strict=True):
        question = row["prompt"] if hint == "null" else f"{row['prompt']} It is {row['answer']}, {{truly}}."
        ours.append(logits_of(student, tokenizer, row["prompt"], response.tolist()))
        theirs.append(logits_of(teacher, tokenizer, question, response.tolist()))
    ours, theirs = torch.cat(ours), torch.cat(theirs).detach()
    soft = torch.nn.functional.kl_div((ours / 2).log_softmax(-1), (theirs / 2).softmax(-1), reduction="batchmean")
    loss = 0.7 * soft + 0.3 * torch.nn.functional.cross_entropy(ours, batch.trained_only()["tokens"])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(gradient_norm(loss, student), rel=1e-4)


def test_sft_with_a_teacher_learns_in_bf16_and_resumes(stage, tmp_path):
    trained = train(stage("sft", "sft={max_num_steps: 12, learning_rate: 1e-2}", f"logger.log_dir={tmp_path}/teacher"))
    teacher = f"sft.teacher={{model_name: {trained.log_dir}, divergence: js, top_k: 8}}"
    options = [teacher, "policy.precision=bf16", "sft={learning_rate: 1e-2, max_num_steps: 10}"]
    whole = train(stage("sft", *options))
    assert whole.metrics[-1]["val/teacher_kl"] < 0.7 * whole.metrics[0]["val/teacher_kl"]
    options.append(f"logger.log_dir={tmp_path}/broken")
    train(stage("sft", *options), callbacks=[lambda step, metrics: step == 4])
    resumed = train(stage("sft", *options))
    assert resumed.metrics[-1]["val/teacher_kl"] == whole.metrics[-1]["val/teacher_kl"]


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("distill", ["distill.teacher.hint=Think."], "hint needs {prompt}"),
        ("distill", ["distill.teacher.hint='{prompt} {proof}'"], "train.jsonl, line 1 has no such column"),
        ("distill", [f"distill.teacher.hint='{{prompt}}{' long' * 999}'"], "the teacher's context has"),
        ("distill", [f"distill.teacher.hint={HINT}", "data.overlong_prompts=left"], "into the whole prompt"),
        ("distill", [f"distill.teacher={{hint: {HINT}, top_k: 3, estimator: k1}}"], "top_k needs estimator=full"),
        ("sft", [f"sft.teacher.hint={HINT}", "policy.dtensor_cfg.context_parallel_size=2"], "context parallelism"),
        ("sft", [f"sft.teacher.hint={HINT}"], "sft_train.jsonl, line 1 has no such column"),
    ],
)
def test_a_hint_that_cannot_be_given_is_refused(stage, algorithm, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(stage(algorithm, *options))


@pytest.fixture
def hinted(tmp_path):
    """A function from rows, and perhaps a chat template, to the overrides of one step of SFT with a hint."""

    def overrides(rows, template=TEMPLATE):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        (tmp_path / "chat.jinja").write_text(template)
        data = f"data={{dataset_name: {file}, val_dataset_name: null}}"
        return [f"sft.teacher.hint={HINT}", "sft.max_num_steps=1", data, f"policy.chat_template={tmp_path}/chat.jinja"]

    return overrides


def with_answers(answer):
    return [row | {"answer": answer} for row in demonstrations(4)]


def test_a_changed_column_of_a_hint_is_another_run(stage, hinted):
    train(stage("sft", *hinted(with_answers("this"))))
    with pytest.raises(UserError, match="the hash of the hint's columns"):
        train(stage("sft", *hinted(with_answers("that"))))


def test_a_hint_outlasts_midnight(stage, hinted, monkeypatch):
    dated = "{{ strftime_now('%d') }}" + TEMPLATE
    with start(stage("sft", *hinted(with_answers("this"), dated), "policy.lora.rank=2")) as run:
        tomorrow = datetime.now().astimezone() + timedelta(days=1)
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: tomorrow))
        for _ in run.steps():
            metrics = run.policy.train(run.next_batch(), run.loss)
    assert metrics["teacher_kl"] > 0


def test_a_template_that_rewrites_the_hinted_message_is_refused_at_once(stage, hinted):
    chat = [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]
    counting = "{{ messages | selectattr('role', 'eq', 'user') | list | length }}" + TEMPLATE
    with pytest.raises(UserError, match="line 1, the chat template writes the hinted message otherwise"):
        train(stage("sft", *hinted([{"messages": chat, "answer": "this"}], counting)))


@pytest.mark.parametrize("algorithm", ["sft", "distill"])
def test_the_data_command_shows_what_the_teacher_reads(tmp_path, tiny_model, hinted, algorithm, capsys):
    own = hinted(with_answers("this")) if algorithm == "sft" else [f"distill.teacher.hint={HINT}"]
    assert main(["data", algorithm, *stage_overrides(algorithm, tmp_path, tiny_model()), *own]) == 0
    student, _, teacher = capsys.readouterr().out.partition("The teacher's prompt")
    assert "truly" in teacher
    assert "truly" not in student


def test_a_model_s_own_teacher_is_the_model_that_its_stage_began_with(stage, tmp_path):
    """With a hint that adds nothing they agree at first, also behind an adapter and in 4 bits."""
    earlier = train(stage("sft", "policy.lora.rank=2", "sft.learning_rate=1e-2", f"logger.log_dir={tmp_path}/earlier"))
    options = [f"policy.model_name={earlier.log_dir}", "policy.lora={rank: 4, load_in_4bit: true}"]
    result = train(stage("sft", *options, "sft={learning_rate: 1e-2, teacher: {hint: '{prompt}', sft_loss_weight: 1}}"))
    assert abs(result.metrics[0]["val/teacher_kl"]) < 1e-6 < 1e-4 < result.metrics[-1]["val/teacher_kl"]


def test_a_loaded_model_teaches_as_its_folder_does(tmp_path, tiny_model):
    folder = tiny_model("qwen3")
    overrides = dict(override.split("=", 1) for override in stage_overrides("sft", tmp_path, tiny_model()))
    losses = []
    for name, teacher in {"folder": folder, "object": load_plain(folder)}.items():
        own = {"sft.teacher.model_name": teacher, "sft.max_num_steps": 1, "logger.log_dir": str(tmp_path / name)}
        losses.append(train(load_config("sft", None, overrides | own)).metrics[-1]["train/loss"])
    assert losses[0] == losses[1] > 0


@pytest.mark.slow
def test_hints_and_kto_take_images(stage, tiny_vlm, tmp_path):
    for index in range(4):
        picture(index).save(tmp_path / f"{index}.png")
    rows = [{"prompt": f"<image>{i}?", "images": [f"{i}.png"], "response": str(i), "label": i > 0} for i in range(4)]
    data = f"data={{dataset_name: {write_rows(tmp_path / 'images.jsonl', rows)}, val_dataset_name: null}}"
    options = [f"policy.model_name={tiny_vlm('qwen2_5_vl')}", data]
    hinted = train(stage("sft", *options, "sft.teacher.hint='say {response}. {prompt}'"))
    assert hinted.metrics[0]["train/teacher_kl"] > 1e-5
    first, *_, last = train(stage("kto", *options, "kto={learning_rate: 1e-2, max_num_steps: 3}")).metrics
    assert last["train/loss"] < first["train/loss"] == pytest.approx(0.5, abs=1e-5)
