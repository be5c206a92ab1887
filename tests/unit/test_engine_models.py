"""What vLLM and SGLang are told of a model, and what happens when they lack it."""

import sys
import venv
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nemo_rl import UserError
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.vllm import registry
from nemo_rl.models.huggingface import named_weights
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from tests.support.family_checks import plain_policy
from tests.support.models import VOCAB


@pytest.fixture
def rwkv(tmp_path):
    """A recurrent model that neither engine has."""
    transformers.RwkvConfig(vocab_size=VOCAB, hidden_size=16, num_hidden_layers=2).save_pretrained(tmp_path / "rwkv")
    return f"policy.model_name={tmp_path / 'rwkv'}"


def backend_of(config):
    return make_plan(config, ModelConfigs()).engine.backend


@pytest.mark.parametrize("family", ["llama4", "nemotron_h"])
def test_a_sync_has_the_tensors_of_the_files_but_for_the_towers(family_model, family):
    recipe = Recipe(family_model(family))
    sent = EngineModel(recipe.config()).as_in_files(named_weights(plain_policy(recipe)))
    stored = load_file(Path(recipe.name, "model.safetensors"))
    towers = [name for name in stored if "vis" in name or "projector" in name]
    torch.testing.assert_close(sent, {name: stored[name] for name in stored.keys() - towers}, rtol=0, atol=0)


def test_a_model_that_vllm_lacks_is_refused_and_never_chosen(stage, rwkv, monkeypatch):
    monkeypatch.setattr("nemo_rl.models.generation.vllm.settings.metadata.version", lambda name: "0.35.0")
    on_a_gpu = [rwkv, "cluster.gpus_per_node=1", "generation.backend=auto"]
    monkeypatch.setattr(registry, "_architectures", lambda: {"RwkvForCausalLM"})
    assert backend_of(stage("grpo", *on_a_gpu)) == "vllm"
    monkeypatch.setattr(registry, "_architectures", lambda: {"LlamaForCausalLM"})
    assert backend_of(stage("grpo", *on_a_gpu)) == "builtin"
    with pytest.raises(UserError, match=r"generation\.backend: vLLM 0\.35\.0 cannot run rwkv models"):
        backend_of(stage("grpo", *on_a_gpu, "generation.backend=vllm"))


@pytest.mark.parametrize(("model_type", "is_lacking"), [("olmo2", False), ("bamba", True)])
def test_only_plain_attention_runs_on_generic_code(monkeypatch, model_type, is_lacking):
    monkeypatch.setattr(registry, "installed_version", lambda: "0.35.0")
    monkeypatch.setattr(registry, "_architectures", frozenset)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCAB, num_hidden_layers=1)
    assert registry.lacks(config) is is_lacking


@pytest.mark.vllm
@pytest.mark.slow
def test_the_installed_vllm_is_asked_what_it_has():
    assert registry.lacks(transformers.RwkvConfig(num_hidden_layers=2))
    assert not registry.lacks(transformers.Mamba2Config(num_hidden_layers=2))


def test_a_model_that_sglang_lacks_is_refused(stage, rwkv, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    package = tmp_path / f"env/lib/python3.{sys.version_info.minor}/site-packages/sglang"
    (package / "srt/models").mkdir(parents=True)
    (package / "__init__.py").touch()
    config = stage("grpo", rwkv, "generation.backend=sglang", f"generation.sglang_cfg.python={tmp_path}/env/bin/python")
    with pytest.raises(UserError, match=r"generation\.backend: SGLang cannot run rwkv models"):
        backend_of(config)
    (package / "srt/models/rwkv.py").write_text("EntryClass = [\n    Other,\n    RwkvForCausalLM,\n]\n")
    assert backend_of(config) == "sglang"
