"""Options that change how one worker's model is built or run, against plain transformers."""

import json
import os
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_rl import UserError, export, train
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from tests.support.models import load_plain
from tests.support.policies import (
    CPU,
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    start_workers,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def alone():
    return Site(InProcessCluster(CPU).start("policy", PolicyWorker), layout_of("dtensor"))


@pytest.mark.parametrize(
    "code", [pytest.param("compile", marks=pytest.mark.slow), pytest.param("liger", marks=pytest.mark.liger)]
)
def test_other_kernels_run_and_change_nothing(tiny_model, tmp_path, code):
    folder = tiny_model("qwen3", distinct=True)
    plugins = ["tests.support.liger_on_cpu"] * (code == "liger")
    with patch.dict(os.environ, TRITON_INTERPRET="1"), start_workers(2, "dtensor", plugins=plugins) as workers:
        site = Site(workers, layout_of("dtensor", tp=2, **{code: True}))
        policy = make_policy(site, folder, Budget(40), gradient_checkpointing=True)
        workers.call("watch", "input_layernorm")
        assert_plain_gradients(policy, tmp_path, load_plain(folder), make_samples(), FULL_LOSS)
        assert workers.call("watched")[0][0].lower().startswith(code)


@pytest.mark.parametrize("attention", [{}, {"attn_implementation": "eager"}], ids=["ours", "eager"])
def test_overrides_give_the_model_that_transformers_builds_from_them(alone, tiny_model, tmp_path, attention):
    overrides = {"rope_scaling": YARN, "rope_theta": 50.0, "rms_norm_eps": 1e-3} | attention
    changed = {"rope_parameters": YARN | {"rope_theta": 50.0}, "rms_norm_eps": 1e-3}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), **changed)
    policy = make_policy(alone, Recipe(tiny_model(), overrides=overrides))
    assert_plain_gradients(policy, tmp_path, model, make_samples(), FULL_LOSS)


def test_a_window_that_is_turned_on_takes_effect(alone, tiny_model, tmp_path):
    overrides = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    model = load_plain(tiny_model("qwen2", **overrides))
    policy = make_policy(alone, Recipe(tiny_model("qwen2"), overrides=overrides))
    assert_plain_gradients(policy, tmp_path, model, make_samples(), FULL_LOSS)


@pytest.mark.parametrize("engine", ["builtin", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
def test_overrides_reach_the_engine_and_the_export(toy, tmp_path, engine):
    options = [f"policy.hf_config_overrides={json.dumps({'rope_scaling': YARN, 'rope_theta': 5.0})}"]
    options += [f"generation.backend={engine}", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]
    with patch.dict(os.environ, vllm_settings.ENVIRONMENT):
        result = train(toy(*options))
    assert result.metrics[-1]["train/logprob_error"] < 1e-5
    rope = load_plain(export(result.checkpoint, tmp_path / "out")).config.rope_parameters
    assert rope == YARN | {"rope_theta": 5.0}
    with pytest.raises(UserError, match="hf_config_overrides"):
        train(toy("grpo.max_num_steps=3"))


@pytest.mark.parametrize("form", ["several files", "pickle", "no prefix"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe"])
def test_every_form_of_a_model_s_files_gives_its_weights(alone, tiny_model, tmp_path, caplog, family, form):
    model = load_plain(tiny_model(family))
    model.save_pretrained(tmp_path, max_shard_size="50KB" if form == "several files" else "1GB")
    if form != "several files":
        tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
        (tmp_path / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    elif form == "no prefix":
        bare = {name.removeprefix(f"{model.base_model_prefix}."): tensor for name, tensor in tensors.items()}
        save_file(bare, tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(
        exported(make_policy(alone, str(tmp_path))), dict(model.named_parameters()), rtol=0, atol=0
    )
    assert ("cannot be read in parts" in caplog.text) == (form == "pickle")


def test_a_large_model_is_saved_and_exported_in_several_files(stage, tiny_model, tmp_path):
    options = [f"policy.model_name={tiny_model('qwen3_moe')}"]
    expected = load_plain(export(train(stage("sft", *options)).checkpoint, tmp_path / "one")).state_dict()
    with patch("nemo_rl.checkpoint.tensors._FILE_BYTES", 1 << 16), patch("nemo_rl.models.export.FILE_BYTES", 1 << 16):
        checkpoint = train(stage("sft", *options, f"logger.log_dir={tmp_path}/again")).checkpoint
        out = export(checkpoint, tmp_path / "several")
    assert len(list(out.glob("*.safetensors"))) > 2 < len(list(checkpoint.glob("policy/weights/*")))
    torch.testing.assert_close(load_plain(out).state_dict(), expected, rtol=0, atol=0)


def test_a_model_whose_head_we_would_get_wrong_is_refused(stage):
    forward = transformers.LlamaForCausalLM.forward

    def with_sharper_logits(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits *= 1.05
        return output

    with (
        patch.object(transformers.LlamaForCausalLM, "forward", with_sharper_logits),
        pytest.raises(UserError, match="does not reproduce"),
    ):
        train(stage("sft"))


def test_every_process_imports_the_plugins(toy, tmp_path):
    (tmp_path / "plugin.py").write_text(f"import os\nopen({str(tmp_path)!r} + f'/seen_{{os.getpid()}}', 'x').close()\n")
    train(toy(f"plugins=[{tmp_path}/plugin.py]", "cluster.workers_per_node=2"))
    assert len(list(tmp_path.glob("seen_*"))) == 1 + 1 + 2 + 2  # the driver, the reward, the engines and the trainers
