"""`export --push-to-hub`, with huggingface_hub's own client and a stand-in for the Hub."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import fsspec
import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from nemo_rl import RunError, UserError, export, load_config, push_to_hub, train
from nemo_rl.cli import main
from nemo_rl.models.export import Export
from nemo_rl.remote import cache_folder
from tests.released import write
from tests.support.hub import READ_TOKEN, TOKEN, commit_of, files_in, logged_in_hub
from tests.support.models import load_plain
from tests.support.runs import demonstrations, stage_overrides, write_rows

TOKENS = torch.tensor([[0, 2, 20, 21, 7, 1, 3, 9, 8]])


@pytest.fixture
def hub(tmp_path, tiny_model):
    with logged_in_hub(tmp_path, {"our/model": Path(tiny_model())}) as hub:
        yield hub


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """LoRA on a local base, whose files hold paths and a credential as many published ones do."""
    folder = tmp_path_factory.mktemp("private")
    base = shutil.copytree(tiny_model(), folder / "my-base")
    planted = {"cache_dir": f"{folder}/cache", "api_key": "planted-credential", "notes": {"from": [f"{folder}/a"]}}
    planted["vocab_path"] = "/planted"
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | planted))
    return train(load_config("sft", None, [*stage_overrides("sft", folder, base), "policy.lora.rank=2"]))


def card_of(hub, name):
    return ModelCard.load(hub.repositories[name] / "README.md")


def follow_the_card(hub, name, **variables):
    """The model that the card's own code loads."""
    exec(re.search(r"(?s)```python\n(.*?)```", card_of(hub, name).text)[1], variables)
    return variables["model"].eval()


def assert_is_the_trained_model(model, checkpoint, tmp_path, load=load_plain):
    expected = load(export(checkpoint, tmp_path / "expected"))
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits, rtol=1e-4, atol=1e-5)
    shutil.rmtree(tmp_path / "expected")


def assert_nothing_private(hub, name, tmp_path, *more):
    for file, path in files_in(hub.repositories[name]).items():
        found = [text for text in (str(tmp_path.parent), TOKEN, "planted", *more) if text.encode() in path.read_bytes()]
        assert found == [], file


def test_a_model_is_pushed_privately_with_its_base_data_method_and_figures(hub, stage, tmp_path, capsys):
    (tmp_path / "rows").mkdir()
    write_rows(tmp_path / "rows/train.jsonl", demonstrations(11))
    hub.repositories["our/rows"] = tmp_path / "rows"
    result = train(stage("sft", "policy.model_name=our/model", "data.dataset_name=our/rows", "policy.precision=bf16"))
    assert main(["export", str(result.log_dir), "--push-to-hub", "tuned"]) == 0
    assert capsys.readouterr().out.endswith(f"Pushed to {hub.url}/me/tuned, which is private\n")
    assert hub.private == {"me/tuned"} and list(cache_folder("pushes").iterdir()) == []
    assert_is_the_trained_model(follow_the_card(hub, "me/tuned"), result.checkpoint, tmp_path)
    assert_nothing_private(hub, "me/tuned", tmp_path)

    card = card_of(hub, "me/tuned")
    assert (card.data.base_model, card.data.datasets, card.data.tags) == ("our/model", ["our/rows"], ["nemo_rl", "sft"])
    first, last = result.metrics[0]["val/loss"], result.metrics[-1]["val/loss"]
    assert [(r.metric_type, r.metric_value) for r in card.data.eval_results] == [("loss", pytest.approx(last, 1e-5))]
    assert f"| Held-out loss | {first:.4g} at step 0 | {last:.4g} at step 2 |" in card.text
    for part in ("| Method | SFT |", "`sft_val.jsonl` (local)", commit_of(hub.repositories["our/model"])[:12]):
        assert part in card.text


def test_the_card_tells_self_distillation_from_sft_and_gives_kto_s_weights(hub, stage, tmp_path):
    first = train(stage("sft", "sft.teacher.hint='{prompt} planted'"))
    second = train(stage("kto", f"policy.model_name={first.log_dir}", "kto.undesirable_weight=2"))
    push_to_hub(second.log_dir, "me/model")
    assert_nothing_private(hub, "me/model", tmp_path)
    for part in (
        "with distillation on fixed data, then KTO",
        "| Teacher | the model that the run began with, with a hint |",
        "| `sft.teacher.divergence` | `forward_kl` |",
        "| `kto.undesirable_weight` | 2 |",
    ):
        assert part in card_of(hub, "me/model").text


def test_an_adapter_on_a_base_from_the_hub_loads_by_its_name(hub, stage, tmp_path):
    own = ["policy.model_name=our/model", "policy.lora.rank=2", "checkpoint.save_freq=1", "policy.chat_template=chatml"]
    result = train(stage("sft", *own))
    earlier = result.checkpoint.with_name("step_1")
    assert push_to_hub(earlier, "me/adapter", adapter=True, public=True) == f"{hub.url}/me/adapter"
    assert hub.private == set()
    assert_is_the_trained_model(peft.AutoPeftModelForCausalLM.from_pretrained("me/adapter"), earlier, tmp_path)
    assert_is_the_trained_model(follow_the_card(hub, "me/adapter"), earlier, tmp_path)
    card = card_of(hub, "me/adapter")
    assert (card.data.library_name, card.data.base_model, card.data.base_model_relation) == (
        "peft",
        "our/model",
        "adapter",
    )
    assert card.data.eval_results is None and "step 2" not in card.text  # only a later step was validated

    (cached,) = (tmp_path / "hub/models--our--model/snapshots").iterdir()
    train(stage("rm", f"policy.model_name={cached}", "policy.lora.rank=2"))
    push_to_hub(tmp_path / "rm", "me/judge", adapter=True)
    assert card_of(hub, "me/judge").data.base_model == "our/model"
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    assert_is_the_trained_model(follow_the_card(hub, "me/judge"), tmp_path / "rm", tmp_path, load)
    assert_nothing_private(hub, "me/judge", tmp_path)


def test_no_file_names_a_local_base_or_keeps_its_private_settings(hub, run, tmp_path, caplog):
    base = run.log_dir.parent / "my-base"
    push_to_hub(run.log_dir, "me/merged")
    push_to_hub(run.log_dir, "me/adapter", adapter=True, out=tmp_path / "kept")
    for name in ("me/merged", "me/adapter"):
        assert_nothing_private(hub, name, tmp_path)
        assert_is_the_trained_model(follow_the_card(hub, name, BASE=base), run.checkpoint, tmp_path)
        assert card_of(hub, name).data.base_model is None and "`my-base`" in card_of(hub, name).text
    assert (
        "config.json lacks api_key, cache_dir, from, vocab_path" in caplog.text
        and "base is a local folder" in caplog.text
    )
    assert_is_the_trained_model(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "kept"), run.log_dir, tmp_path)


def test_a_chain_of_local_runs_is_told_stage_by_stage_without_its_paths_and_secrets(hub, stage, tmp_path, monkeypatch):
    first = train(stage("sft", "policy.model_name=our/model"))
    (tmp_path / "keyed.py").write_text("def judge(response, api_key, url):\n    return len(response)\n")
    monkeypatch.setenv("ROWS", str(write_rows(tmp_path / "planted-rows.jsonl", [{"prompt": "a?"}, {"prompt": "b?"}])))
    odd_name = write_rows(tmp_path / "a`|<img src=x>.jsonl", [{"prompt": "c?"}])
    own = [f"policy.model_name={first.log_dir}", "policy.lora.rank=2", "data.dataset_name=${oc.env:ROWS}"]
    own += [
        f"grpo.env.reward={tmp_path}/keyed.py:judge",
        "grpo.env.reward_kwargs={api_key: planted, url: planted.test}",
    ]
    second = train(stage("grpo", *own, f"data.val_dataset_name={odd_name}", "grpo.num_prompts_per_step=2"))
    shutil.rmtree(first.log_dir / "checkpoints")  # the second has a copy of the one that it began with

    for name, adapter in [("me/merged", False), ("me/adapter", True)]:
        push_to_hub(second.log_dir, name, adapter=adapter)
        assert_nothing_private(hub, name, tmp_path, "keyed.py", "<img")
        assert_is_the_trained_model(follow_the_card(hub, name), second.checkpoint, tmp_path)
        card = card_of(hub, name)
        assert re.findall("(?m)^## Stage.*", card.text) == ["## Stage 1: SFT", "## Stage 2: GRPO"]
        assert "| Reward | `judge` (custom) |" in card.text and "`sft_train.jsonl` (local)" in card.text
        assert card.data.base_model == (None if adapter else "our/model")
        assert f"| {first.metrics[-1]['val/loss']:.4g} at step 2 |" in card.text


def test_a_run_of_python_objects_and_remote_files_is_pushed_from_its_url(hub, tiny_model, tmp_path):
    with fsspec.open("memory://planted-bucket/held_out.jsonl", "w") as file:
        file.write(json.dumps(demonstrations(1, start=20)[0]))
    url = f"memory://{tmp_path.name}"
    options = {
        "policy": {"model_name": load_plain(tiny_model()), "tokenizer_name": tiny_model(), "precision": "fp32"},
        "data": {"dataset_name": demonstrations(4), "val_dataset_name": "memory://planted-bucket/held_out.jsonl"},
        "cluster.gpus_per_node": 0,
        "checkpoint.save_dir": url,
        "logger.log_dir": str(tmp_path / "run"),
    }
    result = train(load_config("sft", None, options))
    push_to_hub(url, "me/model")
    assert_is_the_trained_model(follow_the_card(hub, "me/model"), result.checkpoint, tmp_path)
    assert_nothing_private(hub, "me/model", tmp_path, "memory:")
    for part in ("not on the Hub with SFT", "rows given in Python", "`held_out.jsonl` (remote)", "Held-out loss"):
        assert part in card_of(hub, "me/model").text


def test_figures_of_steps_that_were_done_again_are_not_given_for_the_earlier_weights(hub, stage, tmp_path):
    first = train(stage("sft", "checkpoint.save_freq=1"))
    train(stage("dpo", f"policy.model_name={first.log_dir}"))
    back = [f"checkpoint.resume={first.checkpoint.with_name('step_1')}", "checkpoint.allow_changes=true"]
    train(stage("sft", *back, "sft.learning_rate=0.1"))
    (replaced,) = first.log_dir.glob("checkpoints/replaced_*/step_2")
    for checkpoint, stages_with_figures in [(first.log_dir, 1), (replaced, 0), (tmp_path / "dpo", 1)]:
        push_to_hub(checkpoint, "me/model")
        assert card_of(hub, "me/model").text.count("| Held-out loss |") == stages_with_figures


def test_a_secret_in_the_chat_template_is_refused_before_anything_is_created(hub, stage, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text(
        "{% if x %}{% endif %}" + transformers.AutoTokenizer.from_pretrained("our/model").chat_template
    )
    monkeypatch.setenv("PHRASE", "planted phrase")
    result = train(
        stage("sft", f"policy.chat_template={tmp_path}/t.jinja", "policy.chat_template_kwargs.x=${oc.env:PHRASE}")
    )
    monkeypatch.delenv("PHRASE")
    with pytest.raises(
        UserError, match=r"chat_template.jinja holds the private value of policy.chat_template_kwargs.x"
    ):
        push_to_hub(result.log_dir, "me/model")
    assert "me/model" not in hub.repositories


def test_a_push_replaces_the_earlier_model_and_keeps_other_files(hub, run, tmp_path, monkeypatch):
    def pushed():
        return set(files_in(hub.repositories["me/model"]))

    with monkeypatch.context() as patch:
        patch.setattr("nemo_rl.models.export.FILE_BYTES", 1 << 16)
        push_to_hub(run.log_dir, "me/model")
    assert sum(name.startswith("model-0") for name in pushed()) > 2
    mine = {".gitattributes", "LICENSE", "model.gguf", "old/model.safetensors"}
    for name in mine:
        (hub.repositories["me/model"] / name).parent.mkdir(exist_ok=True)
        (hub.repositories["me/model"] / name).touch()
    for number, options in enumerate([{"precision": "bf16"}, {"adapter": True}, {}]):
        push_to_hub(run.log_dir, "me/model", out=tmp_path / str(number), **options)
        assert pushed() == set(files_in(tmp_path / str(number))) | mine
    assert sum("/commit/" in path for _, path in hub.requests) == 4


@pytest.mark.parametrize("failing", ["/blobs/", "/commit/"])
def test_a_failed_upload_leaves_the_repository_and_the_export(hub, run, tmp_path, failing):
    push_to_hub(run.log_dir, "me/model", adapter=True)
    before = hub.repositories["me/model"]
    hub.refusal, hub.refuses = 413, lambda _, path: failing in path
    with pytest.raises(RunError, match=rf"(?s)413.*The export is in {tmp_path}/kept"):
        push_to_hub(run.log_dir, "me/model", out=tmp_path / "kept")
    assert hub.repositories["me/model"] == before
    hub.refusal = None
    push_to_hub(run.log_dir, "me/model")
    assert_is_the_trained_model(follow_the_card(hub, "me/model"), run.checkpoint, tmp_path)
    assert_is_the_trained_model(load_plain(tmp_path / "kept"), run.checkpoint, tmp_path)


def test_a_repository_that_became_public_during_the_export_is_not_written_to(hub, run, monkeypatch):
    write_export = Export.write
    monkeypatch.setattr(Export, "write", lambda export: hub.private.clear() or write_export(export))
    with pytest.raises(UserError, match="everyone can read me/model"):
        push_to_hub(run.log_dir, "me/model")
    assert set(files_in(hub.repositories["me/model"])) == {".gitattributes"}


@pytest.mark.parametrize(
    ("token", "arguments", "message"),
    [
        ("", "--push-to-hub me/new", "needs a token"),
        ("hf_" + "Expired123456789" * 2, "--push-to-hub me/new", "did not accept the token"),
        (READ_TOKEN, "--push-to-hub me/new", "may not create or write to me/new"),
        (READ_TOKEN, "--push-to-hub me/private", "may not create or write to me/private"),
        (TOKEN, "--push-to-hub others/new", "may not create or write to others/new"),
        (TOKEN, "--push-to-hub me/a/b", "'namespace/repo_name'"),
        (TOKEN, "--push-to-hub=", "--push-to-hub: Repo id"),
        (TOKEN, "--push-to-hub me/public", "everyone can read me/public"),
        (TOKEN, "--push-to-hub me/private --public", "me/private is private"),
        (TOKEN, "--public", "--public needs --push-to-hub"),
    ],
    ids=lambda value: "token" if value.startswith("hf_") else value,
)
def test_a_mistake_is_named_before_the_export(hub, run, tmp_path, monkeypatch, capsys, token, arguments, message):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no_token"))
    hub.repositories |= dict.fromkeys(["me/public", "me/private"], hub.repositories["our/model"])
    hub.private.add("me/private")
    before = dict(hub.repositories)
    assert main(["export", str(run.log_dir), str(tmp_path / "out"), *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and not (token and token in error)
    assert hub.repositories == before and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("gemma3", "seed=1"),
        ("qwen3_5", "seed=1"),
        ("qwen3_moe", "seed=1"),
        pytest.param("llama", "policy.lora.load_in_4bit=true", marks=pytest.mark.bitsandbytes),
    ],
)
def test_the_cards_code_loads_other_kinds_of_model(hub, stage, family_model, tmp_path, family, option):
    hub.repositories["our/other"] = Path(family_model(family))
    result = train(stage("sft", "policy.model_name=our/other", "policy.lora.rank=2", "sft.learning_rate=0.01", option))
    for name, adapter in [("me/merged", False), ("me/adapter", True)]:
        push_to_hub(result.log_dir, name, adapter=adapter)
        model = follow_the_card(hub, name).train()  # or bitsandbytes takes a kernel in bf16, on some CPUs
        assert_is_the_trained_model(model, result.checkpoint, tmp_path)
        assert_nothing_private(hub, name, tmp_path)


def test_a_released_chain_of_runs_is_pushed(hub, tmp_path, monkeypatch):
    with tarfile.open(Path(write.__file__).parent / "local/format_2.tar.gz") as tar:
        tar.extractall(tmp_path / "project", filter="data")
    monkeypatch.chdir(tmp_path / "project")
    push_to_hub("results/second", "me/model")
    assert_is_the_trained_model(follow_the_card(hub, "me/model"), "results/second", tmp_path)
    assert_nothing_private(hub, "me/model", tmp_path, "/tmp/", "results/")
    assert card_of(hub, "me/model").text.count("| Training loss |") == 2
