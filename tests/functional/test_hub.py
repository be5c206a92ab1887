"""A Hub model is one commit for the whole of a run, whatever its branch does meanwhile."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl import UserError, evaluate, export, train
from nemo_rl.models.hub import pinning
from nemo_rl.models.origin import pin
from nemo_rl.models.weights import open_model
from tests.support.adapters import trained_adapter
from tests.support.hub import commit_of, using_hub
from tests.support.models import load_plain
from tests.support.runs import untimed


@pytest.fixture
def hub(tmp_path, tiny_model):
    with using_hub({"our/model": Path(tiny_model()), "our/model@v2": Path(tiny_model(seed=1))}, tmp_path) as hub:
        yield hub


def losses(result):
    return [row["train/loss"] for row in result.metrics if "train/loss" in row]


@pytest.mark.parametrize("storage", ["", "memory://pinned"], ids=["disk", "url"])
def test_a_run_resumes_and_exports_with_the_commit_that_it_began_with(hub, stage, tiny_model, tmp_path, storage):
    own = ["policy.lora.rank=2", "policy.model_name=our/model", *[f"checkpoint.save_dir={storage}"] * bool(storage)]
    unbroken = train(stage("dpo", *own[:2], "dpo.max_num_steps=3", f"logger.log_dir={tmp_path}/unbroken"))
    first = train(stage("dpo", *own, "dpo.max_num_steps=2"))
    if storage:
        shutil.rmtree(first.log_dir / "checkpoints")
    hub.repositories["our/model"] = Path(tiny_model(seed=1))
    hub.requests.clear()

    resumed = train(stage("dpo", *own, "dpo.max_num_steps=3"))
    adapter = export(resumed.checkpoint, tmp_path / "adapter", adapter=True)
    assert untimed(resumed.metrics)[-1] == untimed(unbroken.metrics)[-1]
    assert hub.requests == []
    options = json.loads((adapter / "adapter_config.json").read_text())
    assert (options["base_model_name_or_path"], options["revision"]) == ("our/model", commit_of(Path(tiny_model())))

    afresh = train(stage("dpo", *own, "dpo.max_num_steps=3", "checkpoint.resume=never"))
    assert losses(afresh)[-1] != losses(unbroken)[-1]


def test_a_revision_is_a_tag_or_a_commit(hub, stage, tiny_model, tmp_path):
    def first_loss(name):
        return losses(
            train(stage("sft", f"policy.model_name={name}", "sft.max_num_steps=1", "checkpoint.resume=never"))
        )

    other = tiny_model(seed=1)
    assert first_loss("our/model@v2") == first_loss(f"our/model@{commit_of(Path(other))}") == first_loss(other)
    assert first_loss("our/model") == first_loss(tiny_model()) != first_loss(other)
    with pytest.raises(UserError, match=r"policy\.model_name: cannot load 'our/model@v3'"):
        first_loss("our/model@v3")


def test_an_adapter_s_base_is_the_revision_that_it_names(hub, stage, tiny_model, tmp_path):
    model = trained_adapter(load_plain(tiny_model(seed=1)), [[0, 2, 9, 3]])
    model.peft_config["default"].base_model_name_or_path = "our/model"
    model.peft_config["default"].revision = "v2"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    hub.repositories["our/adapter"] = tmp_path / "adapter"
    result = train(stage("sft", "policy.model_name=our/adapter", "sft.max_num_steps=1", "sft.learning_rate=1e-30"))
    exported = load_plain(export(result.checkpoint, tmp_path / "model"))
    torch.testing.assert_close(exported.state_dict(), model.merge_and_unload().state_dict(), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_workers_ask_the_hub_nothing(hub, toy, tmp_path):
    own = ["policy.model_name=our/model", "grpo.kl_coeff=0.1", "grpo.max_num_steps=1", "checkpoint.resume=never"]
    train(toy(*own))
    assert len(hub.requests) == len(set(hub.requests))
    hub.requests.clear()
    train(toy(*own, "cluster.workers_per_node=2"))
    assert hub.requests == [("GET", "/api/models/our/model")]  # the driver's, for the commit


def test_a_cache_that_transformers_filled_serves_offline(hub, stage, monkeypatch):
    import transformers
    from huggingface_hub import constants

    transformers.AutoTokenizer.from_pretrained("our/model")
    transformers.AutoModelForCausalLM.from_pretrained("our/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert evaluate(stage("eval", "policy.model_name=our/model"))["val/count"]
    assert hub.requests == []


def assert_opens_as(name, folder):
    with pinning({}):
        weights = open_model(pin(name, "policy.model_name"), "policy.model_name")
    for key, expected in load_plain(folder).named_parameters():
        assert torch.equal(weights[key].whole(), expected)


@pytest.mark.parametrize("obstacle", ["a read-only cache", "no token"])
def test_a_cache_that_transformers_filled_serves_where_it_cannot_grow(hub, tiny_model, tmp_path, monkeypatch, obstacle):
    import transformers

    def refuse(*args, **kwargs):  # a file's mode would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    transformers.AutoModelForCausalLM.from_pretrained("our/model")
    if obstacle == "no token":
        hub.refusal = 401
    else:
        monkeypatch.setattr("huggingface_hub.file_download.WeakFileLock", refuse)
    assert_opens_as("our/model", tiny_model())
    with pytest.raises(UserError, match=r"401|Read-only"):
        assert_opens_as("our/model@v2", tiny_model(seed=1))


def test_a_repository_may_have_only_pickles_and_a_file_named_like_our_manifest(hub, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_plain(tiny_model()).state_dict(), folder / "pytorch_model.bin")
    (folder / "checkpoint.json").write_text("{}")
    hub.repositories["our/old"] = folder
    assert_opens_as("our/old", tiny_model())
