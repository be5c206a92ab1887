"""Models that bring their own code, and models that cannot run."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from nemo_rl import UserError, export, train
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.vllm import settings as vllm_settings
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from tests.support import family_checks
from tests.support.families import change_config, config_of, load_whole, tensors_of
from tests.support.family_cases import CONFIGS
from tests.support.forked_vllm import forking
from tests.support.hub import using_hub
from tests.support.models import save_tiny_model, tiny_tokenizer

TRUST = "policy.trust_remote_code=true"
CODE = {
    "configuration_doubled.py": """
import os
from pathlib import Path

from transformers import LlamaConfig

Path(os.environ["CODE_HAS_RUN"]).touch()


class DoubledConfig(LlamaConfig):
    model_type = "doubled"
""",
    "modeling_doubled.py": """
from transformers import LlamaForCausalLM, LlamaModel

from .configuration_doubled import DoubledConfig


class DoubledModel(LlamaModel):
    config_class = DoubledConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, output: 2 * output)


class DoubledForCausalLM(LlamaForCausalLM):
    config_class = DoubledConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = DoubledModel(config)
""",
    "tokenization_doubled.py": """
from transformers import PreTrainedTokenizerFast


class DoubledTokenizer(PreTrainedTokenizerFast):
    pass
""",
}
AUTO_MAP = {
    "AutoConfig": "configuration_doubled.DoubledConfig",
    "AutoModelForCausalLM": "modeling_doubled.DoubledForCausalLM",
}


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    """The folder of a Llama whose own code doubles the output of each MLP."""
    monkeypatch.setenv("CODE_HAS_RUN", str(tmp_path / "has_run"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = Path(save_tiny_model(tmp_path / "doubled"))
    for name, code in CODE.items():
        (folder / name).write_text(code)
    change_config(folder, model_type="doubled", architectures=["DoubledForCausalLM"], auto_map=AUTO_MAP)
    classes = {"AutoTokenizer": [None, "tokenization_doubled.DoubledTokenizer"]}
    change_config(folder, "tokenizer_config.json", tokenizer_class="DoubledTokenizer", auto_map=classes)
    yield folder
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def as_plain_llama(folder, target):
    """Return the folder of the same function, computed by transformers' own Llama."""
    plain = save_tiny_model(target)
    model = load_whole(plain)
    weights = {name: tensor * 2 if "down_proj" in name else tensor for name, tensor in tensors_of(folder).items()}
    model.load_state_dict(weights, strict=False)
    shutil.rmtree(plain)
    model.save_pretrained(plain)
    tiny_tokenizer().save_pretrained(plain)
    return plain


def test_the_code_runs_on_two_workers_and_goes_into_the_export(toy, doubled, tmp_path):
    options = ["grpo.max_num_steps=1", "grpo.kl_coeff=0.1"]
    plain = as_plain_llama(doubled, tmp_path / "plain")
    expected = train(toy(f"policy.model_name={plain}", *options, f"logger.log_dir={tmp_path}/expected")).metrics[-1]
    result = train(toy(f"policy.model_name={doubled}", TRUST, *options, "cluster.workers_per_node=2"))
    for name in ("train/reward", "train/entropy"):
        assert result.metrics[-1][name] == pytest.approx(expected[name], rel=1e-4)
    assert result.metrics[-1]["train/logprob_error"] < 1e-4

    out = export(result.log_dir, tmp_path / "out")
    assert type(transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)).__name__ == "DoubledTokenizer"
    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert type(model).__name__ == "DoubledForCausalLM"


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_runs_the_code(doubled):
    change_config(doubled, auto_map=AUTO_MAP | {"AutoModel": "modeling_doubled.DoubledModel"})
    with forking() as in_a_fork:
        in_a_fork(family_checks.check_updates, Recipe(str(doubled), trust_remote_code=True))


def test_an_engine_cannot_run_code_that_has_no_base_model(doubled):
    recipe = Recipe(str(doubled), trust_remote_code=True)
    assert not EngineModel(recipe.config()).runs_on_generic_code
    change_config(doubled, auto_map=AUTO_MAP | {"AutoModel": "modeling_doubled.DoubledModel"})
    assert EngineModel(recipe.config()).runs_on_generic_code


@pytest.mark.parametrize("options", [{"trust_remote_code": True}, {"engine_kwargs": {"trust_remote_code": True}}])
def test_vllms_own_option_lets_no_code_run(doubled, options):
    change_config(doubled, model_type="llama")
    spec = EngineSpec("vllm", Recipe(str(doubled)), "fp32", 128, GenerationConfig(backend="vllm", vllm_cfg=options))
    assert vllm_settings.arguments(spec)["trust_remote_code"] is False


def test_a_hub_model_s_checkpoint_needs_the_permission_again(stage, doubled, tmp_path):
    with using_hub({"our/doubled": doubled}, tmp_path):
        first = train(stage("sft", "policy.model_name=our/doubled", TRUST, "policy.lora.rank=2"))
        second = [f"policy.model_name={first.log_dir}", f"logger.log_dir={tmp_path}/second"]
        with pytest.raises(UserError, match=r"policy\.trust_remote_code=true"):
            train(stage("sft", *second))
        train(stage("sft", *second, TRUST))


def test_without_the_permission_no_code_runs(stage, doubled, tmp_path, tiny_model):
    with pytest.raises(UserError, match=r"policy\.model_name: .*doubled models.*policy\.trust_remote_code=true"):
        train(stage("sft", f"policy.model_name={doubled}"))
    with pytest.raises(UserError, match=r"policy\.tokenizer_name: .*policy\.trust_remote_code=true"):
        train(stage("sft", f"policy.tokenizer_name={doubled}"))
    assert not (tmp_path / "has_run").exists()


def test_transformers_own_implementation_is_preferred(stage, doubled, tmp_path):
    change_config(doubled, model_type="llama")
    tiny_tokenizer().save_pretrained(doubled)
    out = export(train(stage("sft", f"policy.model_name={doubled}", TRUST)).log_dir, tmp_path / "out")
    assert not (tmp_path / "has_run").exists()
    assert "auto_map" not in config_of(out)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"modeling_', '"other/repository--modeling_', "other/repository, whose revision"),
        ("modeling_doubled.py", "from transformers", "import no_such_package\nfrom transformers", "no_such_package"),
        ("modeling_doubled.py", "2 * output", "output.flip(1)", "does not reproduce their outputs"),
        ("modeling_doubled.py", "2 * output", "output.missing", "doubled are not supported.*AttributeError"),
    ],
)
def test_code_that_cannot_be_used_is_refused(stage, doubled, file, old, new, message):
    (doubled / file).write_text((doubled / file).read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"(?s)policy\.model_name: .*{message}"):
        train(stage("sft", f"policy.model_name={doubled}", TRUST))


@pytest.mark.parametrize("model_type", ["t5", "whisper", "qwen2_audio", "bert", "vit", "glm4v", "unheard_of"])
def test_a_family_that_cannot_run_is_refused_by_name(stage, tmp_path, model_type):
    folder = tmp_path / "model"
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(UserError, match=rf"policy\.model_name: .*{model_type}"):
        train(stage("sft", f"policy.model_name={folder}"))


def test_any_wrapper_around_a_causal_language_model_trains_on_text(stage, tmp_path):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    config = transformers.LlavaConfig(text_config=CONFIGS["qwen2"] | {"model_type": "qwen2"}, vision_config=vision)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    result = train(stage("sft", f"policy.model_name={tmp_path}/base"))
    before, after = load_whole(tmp_path / "base"), load_whole(export(result.log_dir, tmp_path / "out"))
    torch.testing.assert_close(after.model.vision_tower.state_dict(), before.model.vision_tower.state_dict())
    assert not torch.equal(after.lm_head.weight, before.lm_head.weight)


def test_a_wrapper_that_changes_what_its_language_model_computes_is_refused(tmp_path):
    # Cohere's own head scales the logits, and LLaVA's does not.
    text = CONFIGS["qwen2"] | {"model_type": "cohere", "head_dim": 16}
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.LlavaConfig(text_config=text, vision_config=vision).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"llava are not supported: their language model alone"):
        probe(Recipe(str(tmp_path)))
