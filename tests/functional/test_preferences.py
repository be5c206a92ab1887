"""KTO's rows and runs, and ORPO without its prompts. `test_against_trl.py` has their losses."""

import json
import re
from itertools import pairwise

import pytest
import torch

from nemo_rl import Batch, KTOLoss, Policy, Sample, UserError, start, train, with_mismatches
from tests.support.models import load_plain
from tests.support.runs import assert_same_run, labelled, pairs, say, write_rows


def first_batch(config):
    with start(config) as run:
        for _ in run.steps(1):
            batch = run.next_batch()
            run.policy.train(batch, run.loss)
        texts = [run.tokenizer.decode(row, skip_special_tokens=True) for row in batch.trained_only().split("tokens")]
    return batch, texts


def test_each_form_of_a_labelled_row(stage, tmp_path):
    chat = [say("user", "a"), say("assistant", "earlier"), say("user", "b"), say("assistant", "last")]
    rows = [
        {"prompt": "p", "completion": "good", "label": "TRUE"},
        {"instruction": "q", "output": "bad", "kto_tag": 0},
        {"messages": chat, "label": False},
        {"prompt": "s", "completion": "own", "label": False, "chosen": None, "rejected": None},
        {"prompt": "t", "completion": "unpaired", "label": False, "chosen": "other", "rejected": "unpaired"},
        {"prompt": "r", "chosen": "yes", "rejected": "no", "completion": None, "label": None},
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    batch, texts = first_batch(
        stage("kto", f"data={{dataset_name: {file}, shuffle: false}}", "kto.global_batch_size=6")
    )
    own = [("good", 0), ("bad", 1), ("last", 1), ("own", 1), ("unpaired", 1), ("yes", 0), ("no", 1)]
    assert list(zip(map(str.strip, texts), batch.scalars["side"].tolist(), strict=True)) == own + own[5:] + own[:5]
    assert batch.scalars["mismatched"].tolist() == [0] * 7 + [1] * 7


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "p", "completion": "c"}, "line 3: no label says whether the reply is good or bad"),
        ({"prompt": "p", "completion": "c", "label": 3}, "a reply's label must be true, false, 1 or 0, not 3"),
        ({"text": "plain", "label": True}, "line 3: there is no response with a label"),
    ],
)
def test_a_row_without_a_verdict_is_refused(stage, tmp_path, row, message):
    file = write_rows(tmp_path / "rows.jsonl", [*labelled(2), row])
    with pytest.raises(UserError, match=re.escape(message)):
        train(stage("kto", f"data.dataset_name={file}"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["data.chosen_key=beter"], "there is no column 'beter'"),
        (["data.chosen_key=completion", "data.label_key=label"], "name a pair's columns"),
        (["kto={global_batch_size: null, micro_batch_size: 1, gradient_accumulation_steps: 1}"], "at least 2"),
    ],
)
def test_options_that_kto_cannot_follow_are_refused(stage, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(stage("kto", *options))


def test_validation_weighs_each_response_alike(stage, tmp_path):
    """At first every response's loss is half its weight, whatever z's samples are."""
    files = [write_rows(tmp_path / "pairs.jsonl", pairs(2, 30)), write_rows(tmp_path / "bad.jsonl", labelled(1, 40))]
    options = [f"data.val_dataset_name=[{files[0]}, {files[1]}]", "kto={undesirable_weight: 3, max_num_steps: 1}"]
    assert train(stage("kto", *options)).metrics[0]["val/loss"] == pytest.approx(0.5 * (2 * 1 + 3 * 3) / 5)


def test_validation_seldom_mismatches_a_prompt_with_its_own_response(stage, tmp_path, monkeypatch):
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs(16, start=30)
        for side in ("chosen", "rejected")
    ]
    seen = []
    monkeypatch.setattr(Policy, "evaluate", lambda self, batch, loss: seen.append(batch) or {"loss": 0.5})
    train(stage("kto", f"data.val_dataset_name={write_rows(tmp_path / 'val.jsonl', rows)}", "kto.max_num_steps=1"))
    samples = zip(seen[0].split("tokens"), seen[0].split("trained"), strict=True)
    prompts = [tokens[~trained].tolist() for tokens, trained in samples][:32]
    assert sum(first == second for first, second in pairwise(prompts)) <= 4  # of 16 in the file's order


def test_kto_in_an_rl_loop_leaves_masked_responses_out(stage):
    loss = KTOLoss(undesirable_weight=3)
    with start(stage("grpo", "policy.lora.rank=2")) as run:
        for _ in run.steps(1):
            batch = run.sample()
            is_masked = torch.arange(len(batch)) % 2 == 0
            batch = batch.with_scalars(side=(~is_masked).long(), masked=is_masked.double())
            with pytest.raises(UserError, match="on each minibatch"):
                next(run.minibatches(with_mismatches(batch, 64), loss))
            (update,) = run.minibatches(batch, loss)
            metrics = run.policy.train(run.add_logprobs(with_mismatches(update, 64), loss), loss)
    assert metrics["loss"] == pytest.approx(1.5, abs=1e-5)


def test_a_mismatched_sample_is_never_cut_inside_an_image():
    with_a_tool = Sample([1, 2, 3, -7, -7, -7, 4], [False, True, False, False, False, False, True], scalars={"side": 0})
    plain = Sample([5, 5, 5, 6], [False, False, False, True], group=1, episode=1, scalars={"side": 1})
    batch = with_mismatches(Batch.from_samples([with_a_tool, plain]), 7)
    assert [tokens.tolist() for tokens in batch.split("tokens")[2:]] == [[1, 6], [5, 5, 5, 2, 3]]


def test_a_changed_label_is_another_run(stage, tmp_path):
    config = stage("kto")
    train(config)
    rows = labelled(11)
    rows[0]["label"] = True
    write_rows(tmp_path / "kto_train.jsonl", rows)
    with pytest.raises(UserError, match="the training data's hash"):
        train(config)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kto_learns_and_resumes_over_epochs(stage, tmp_path, precision):
    options = [f"policy.precision={precision}", "kto={max_num_steps: 8, learning_rate: 3e-3, val_period: 4}"]
    whole = train(stage("kto", *options))
    assert [whole.metrics[0][f"val/{name}"] for name in ("loss", "accuracy")] == pytest.approx([0.5, 0.5])
    assert whole.metrics[-1]["val/loss"] < 0.45
    options.append(f"logger.log_dir={tmp_path}/broken")
    train(stage("kto", *options), callbacks=[lambda step, metrics: step == 4])
    assert_same_run(train(stage("kto", *options)), whole)


def test_a_loop_makes_a_batch_for_kto_of_its_own_rows(stage):
    """The reference that the run loads for it gives the same loss as the log-probs that were computed ahead."""
    with start(stage("kto", "data.shuffle=false", "kto={max_num_steps: 3, learning_rate: 1e-2}")) as run:
        for step in run.steps():
            ahead = run.next_batch()
            rows = labelled(11)[4 * (step - 1) : 4 * step]
            own = run.batch_from_rows([{"prompt": row["prompt"], "response": row["completion"]} for row in rows])
            own = own.with_scalars(side=torch.tensor([int(not row["label"]) for row in rows]))
            own = run.add_logprobs(with_mismatches(own, 64), KTOLoss())
            expected = run.policy.evaluate(own, KTOLoss())
            metrics = run.policy.train(ahead, run.loss)
            for name in ("loss", "margin", "kl"):
                assert metrics[name] == pytest.approx(expected[name], abs=1e-5)
    assert expected["loss"] != pytest.approx(0.5, abs=0.01)


def test_orpo_can_leave_its_prompts_untrained(stage, tiny_model):
    with start(stage("dpo", "dpo={preference_loss: orpo, orpo_prompt_loss: false}")) as run:
        batch = run.batch_from_rows(pairs(4), pairs=True)
        metrics = run.policy.evaluate(batch, run.loss)
    chosen, model, losses = batch.select(batch.scalars["side"] == 0), load_plain(tiny_model()), []
    for tokens, trained in zip(chosen.split("tokens"), chosen.split("trained"), strict=True):
        logits = model(tokens[None]).logits[0, :-1][trained[1:]]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[trained], reduction="none"))
    assert metrics["sft_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_published_pairs_as_a_table_of_labelled_rows(stage, public_data, tmp_path):
    """LLaMA-Factory's preferences give the same responses as pairs, and as a spreadsheet of single rows."""
    import pandas

    published = json.loads((public_data / "chat/preferences_sharegpt.json").read_bytes())
    published = [row for row in published if len(row["conversations"]) == 1 and len(json.dumps(row)) < 900][:3]
    table = [
        {"Prompt": row["conversations"][0]["value"], "Completion": row[side]["value"], "Label": side == "chosen"}
        for row in published
        for side in ("chosen", "rejected")
    ]
    pandas.DataFrame(table).to_csv(tmp_path / "table.csv", sep=";", index=False)
    found = []
    for file in (write_rows(tmp_path / "pairs.jsonl", published), tmp_path / "table.csv"):
        data = f"data={{dataset_name: {file}, shuffle: false}}"
        longer = "policy={hf_config_overrides: {max_position_embeddings: 1024}, max_seq_len: 1024}"
        batch, texts = first_batch(stage("kto", data, longer, "kto.global_batch_size=6", f"logger.log_dir={file}.run"))
        found.append((texts[:6], batch.scalars["side"].tolist()[:6]))
    assert found[0] == found[1]
    assert found[0][1] == [0, 1] * 3


def test_a_loss_that_prepares_no_batch_is_told_so(stage):
    class Forgetful(KTOLoss):
        def prepare(self, batch, policy):
            super().prepare(batch, policy)

    with start(stage("kto")) as run, pytest.raises(UserError, match=r"Forgetful\.prepare must return a batch"):
        run.policy.evaluate(
            run.batch_from_rows(pairs(2), pairs=True).with_scalars(mismatched=torch.zeros(4)), Forgetful()
        )
