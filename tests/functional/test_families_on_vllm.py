"""Each listed family, in its published form, on the real vLLM against plain transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl import export, train
from nemo_rl.models.recipe import Recipe
from tests.support import family_checks, servers
from tests.support.engines import engines
from tests.support.family_cases import ON_VLLM
from tests.support.forked_vllm import forking
from tests.support.models import VOCAB
from tests.support.runs import write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def in_a_fork():
    with forking() as call:
        yield call


def edited_copy(folder, target, change):
    """Copy a checkpoint, and let `change` edit its config and its tensors."""
    shutil.copytree(folder, target)
    config = json.loads((target / "config.json").read_text())
    tensors = {name: tensor.clone() for name, tensor in load_file(target / "model.safetensors").items()}
    change(config, tensors)
    (target / "config.json").write_text(json.dumps(config))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return str(target)


@pytest.mark.parametrize("family", ON_VLLM)
def test_samples_follow_each_update(in_a_fork, family_model, family):
    in_a_fork(family_checks.check_updates, Recipe(family_model(family)))


@pytest.mark.parametrize("family", ON_VLLM)
def test_an_export_loads_whole(in_a_fork, family_model, stage, tmp_path, family):
    rows = write_rows(tmp_path / "row.jsonl", [{"prompt": "say 1", "response": "1 ok"}])
    options = [f"policy.model_name={family_model(family)}", f"data.dataset_name={rows}", "data.val_dataset_name=null"]
    options += ["sft.global_batch_size=1", "sft.max_num_steps=1", "sft.learning_rate=1e-2"]
    checkpoint = train(stage("sft", *options)).checkpoint
    in_a_fork(family_checks.check_files, str(export(checkpoint, tmp_path / "export")))


def test_changes_reach_the_language_models_config(in_a_fork, family_model, tmp_path):
    """The files are FP8, and have a head of their own although their config ties it."""

    def change(config, tensors):
        config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        for name in [name for name in tensors if name.endswith("down_proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(1 / 64)

    folder = edited_copy(family_model("qwen3_5"), tmp_path / "model", change)
    Path(folder, "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    overrides = {"rope_theta": 5.0, "rms_norm_eps": 0.01}
    recipe = Recipe(folder, new_tokens=tuple(range(VOCAB, VOCAB + 70)), overrides=overrides)
    in_a_fork(family_checks.check_updates, recipe)


def test_an_mxfp4_base_starts_unquantised(in_a_fork, family_model, tmp_path):
    def change(config, tensors):
        config["quantization_config"] = {"quant_method": "mxfp4"}
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 121, dtype=torch.uint8)

    in_a_fork(family_checks.check_updates, Recipe(edited_copy(family_model("gpt_oss"), tmp_path / "model", change)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # Only the engines read these, so a config that transformers made lacks them, and a shrunken one has them wrong.
        ("deepseek_v3", {"scoring_func": None, "topk_method": None}),
        ("lfm2", {"block_dim": 2048, "conv_dim": 2048}),
    ],
)
def test_the_engine_computes_what_transformers_does(in_a_fork, family_model, tmp_path, family, changes):
    folder = edited_copy(family_model(family), tmp_path / "model", lambda config, _: config.update(changes))
    in_a_fork(family_checks.check_updates, Recipe(folder))


def test_a_parameter_that_a_sync_leaves_unset_is_named(in_a_fork, family_model):
    in_a_fork(family_checks.check_a_lost_tensor_is_named, family_model("qwen3_5"), "dt_bias")


def test_a_retry_uses_no_prefix_of_the_step_that_failed(in_a_fork, family_model):
    in_a_fork(family_checks.check_a_retry, family_model("qwen3"))


def test_a_running_server_takes_a_multimodal_checkpoints_names(family_model, monkeypatch, tmp_path):
    folder = family_model("llama4")
    monkeypatch.setenv("VLLM_API_KEY", servers.KEYS["VLLM_API_KEY"])
    monkeypatch.setenv("NRL_SHARED_DIR", str(tmp_path))
    flags = [*servers.AS_DOCUMENTED["vllm"], "--language-model-only", "--max-num-seqs", "8"]
    flags += ["--override-generation-config", '{"attn_temperature_tuning": true}']
    model = family_checks.plain_policy(Recipe(folder))
    with servers.running("vllm", folder, flags) as url, engines("vllm", folder, urls=[url]) as rig:
        for version in (1, 2):
            family_checks.assert_follows_an_update(rig.generation, model, version)
