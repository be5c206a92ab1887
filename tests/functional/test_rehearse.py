"""`nemo-rl rehearse`: sound jobs pass, each planted fault fails by name, and nothing of the real job is touched."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
import pytest
import transformers

from nemo_rl import export, train
from nemo_rl.cli import main
from tests.support.family_cases import CONFIGS
from tests.support.gpu_recipes import RECIPES, algorithm_of, write_stand_ins
from tests.support.models import TEMPLATE, tiny_tokenizer
from tests.support.runs import stage_overrides, write_rows
from tests.support.vision import picture

REWARD = "def reward(response, answer):\n    return float(response.endswith(str(answer)))\n"
WITHOUT_QUESTIONS = TEMPLATE.replace("m.content", "m.content if m.role == 'assistant' else ''")

# Each is a plugin. They change classes for good, so the rehearsals that use them run in a process of their own.
WRONG_NAME = """
from nemo_rl.models.policy.trainer import Trainer
listed = Trainer.begin_export
Trainer.begin_export = lambda self, with_base: [
    entry._replace(name=entry.name.replace("1.mlp.up_proj", "1.mlp.upper_proj")) for entry in listed(self, with_base)
]
"""
SWAPPED_NAMES = """
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
load = BuiltinEngine.load
def swapped(name):
    return name.replace("k_proj", "v_proj") if "k_proj" in name else name.replace("v_proj", "k_proj")
BuiltinEngine.load = lambda self, weights: load(self, {swapped(name): value for name, value in weights.items()})
"""
WRONG_GRADIENT = """
from nemo_rl.models.policy.dtensor.backend import DTensorBackend
accumulate = DTensorBackend.accumulate
def slightly_wrong(self, *arguments):
    accumulate(self, *arguments)
    for part in self.parts:
        if part.cut(part.tensor)[0].name == "model.layers.0.input_layernorm.weight":
            part.tensor.grad *= 1.01
DTensorBackend.accumulate = slightly_wrong
"""
FORGOTTEN_COUNTER = """
from nemo_rl.models.policy.optimizer import Optimizer
Optimizer.set_counters = lambda self, updates, loss_scale: None
"""
INCOMPLETE_EXPORT = """
from nemo_rl.models import export_model
save = export_model.save_tensors
export_model.save_tensors = lambda tensors, path: save(
    {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}, path
)
"""


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """A real size, with no weights. Only the vocabulary is small."""
    folder = tmp_path_factory.mktemp("llama_8b")
    sizes = dict(intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=8)
    transformers.LlamaConfig(**sizes, vocab_size=64, bos_token_id=0, eos_token_id=1).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def job(tmp_path, tiny_model):
    """A function from an algorithm and overrides to the arguments of its rehearsal."""

    def arguments(algorithm, *overrides):
        base = stage_overrides(algorithm, tmp_path, tiny_model())
        (tmp_path / "reward.py").write_text(REWARD)
        return ["rehearse", algorithm, *base, *overrides]

    return arguments


@pytest.fixture
def rehearse(job, capsys):
    def run(algorithm, *overrides, status=0):
        returned = main(job(algorithm, *overrides))
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return sections_of(printed)

    return run


def sections_of(printed):
    """The checklist's sections by their headings, each on one line."""
    assert "Traceback" not in printed
    parts = (part.strip().partition("\n") for part in printed.split("\n\n"))
    return {heading: " ".join(rest.split()) for heading, _, rest in parts}


def in_a_process(arguments, status, cwd=None):
    command = [Path(sys.executable).with_name("nemo-rl"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=1200, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return sections_of(done.stdout + done.stderr)


def test_a_cluster_job_passes_and_touches_nothing_of_its_own(rehearse, llama_8b, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("RAY_ADDRESS", "no such cluster")
    found = rehearse(
        "grpo",
        *[f"policy.model_name={llama_8b}", "cluster.gpus_per_node=1", "generation.backend=sglang", "grpo.kl_coeff=0.1"],
        *["policy.lora={rank: 4, target_modules: ['layers.7.*']}", "generation.temperature=0.7"],
        *["checkpoint.save_dir=memory://rehearsed", f"logger.tensorboard={{enabled: true, log_dir: {tmp_path}/board}}"],
    )
    for check in ("plan", "reward", "loading", "policy's gradient", "reference", "weight sync", "export", "resume"):
        assert f"- {check}: " in found["Passed"]
    assert "bit for bit" in found["Passed"]
    for gap in ("SGLang", "logger.tensorboard", "checkpoint.save_dir", "first 512"):
        assert gap in found["Not covered"]
    assert "own loss" not in found["Not covered"]
    assert not [path for path in (tmp_path / "scratch").iterdir() if "rehearsal" in path.name]
    assert not (tmp_path / "grpo").exists()
    assert not (tmp_path / "board").exists()
    assert not fsspec.filesystem("memory").exists("/rehearsed")
    assert os.environ["RAY_ADDRESS"] == "no such cluster"


@pytest.mark.parametrize(
    ("algorithm", "overrides", "cause"),
    [
        ("sft", ["cluster.gpus_per_node=3", "policy.dtensor_cfg.tensor_parallel_size=3"], "plan: policy.dtensor_cfg"),
        ("sft", ["policy.chat_template=\"{{ raise_exception('no chats') }}\""], "no chats"),
        ("grpo", [f'policy.chat_template="{WITHOUT_QUESTIONS}"'], "the same prompt for 7 questions"),
        ("grpo", ["data.max_prompt_length=3", "data.overlong_prompts=error"], "data.max_prompt_length is 3"),
    ],
)
def test_a_job_that_cannot_start_fails_with_the_cause(rehearse, algorithm, overrides, cause):
    assert cause in rehearse(algorithm, *overrides, status=2)["Failed"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "ZeroDivisionError"),
        ("return float(response == answer)", "gives a row's own answer no more than"),  # the answers are numbers
    ],
)
def test_a_broken_reward_fails_with_the_cause(rehearse, tmp_path, body, cause):
    (tmp_path / "broken.py").write_text(f"def reward(response, answer):\n    {body}\n")
    failed = rehearse("grpo", f"grpo.env.reward={tmp_path}/broken.py:reward", status=2)["Failed"]
    assert failed.startswith("- reward: ")
    assert cause in failed


@pytest.mark.slow_except("wrong gradient")
@pytest.mark.parametrize(
    ("algorithm", "plugin", "check", "cause"),
    [
        pytest.param("grpo", WRONG_NAME, "steps", "model.layers.1.mlp.upper_proj.weight", id="wrong name"),
        pytest.param("grpo", SWAPPED_NAMES, "weight sync", "does not compute the synced model", id="swapped names"),
        pytest.param("sft", WRONG_GRADIENT, "policy's gradient", "1.0% in model.layers.0.input", id="wrong gradient"),
        pytest.param("sft", FORGOTTEN_COUNTER, "resume", "differs from the unbroken run's", id="forgotten counter"),
        pytest.param("sft", INCOMPLETE_EXPORT, "export", "no weights for model.norm.weight", id="incomplete export"),
    ],
)
def test_a_planted_fault_fails_its_own_check_alone(job, tmp_path, algorithm, plugin, check, cause):
    (tmp_path / "fault.py").write_text(plugin)
    failed = in_a_process(job(algorithm, f"plugins=[{tmp_path}/fault.py]"), status=1)["Failed"]
    assert failed.startswith(f"- {check}: ")
    assert cause in failed
    assert " - " not in failed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "overrides", "check"),
    [
        ("dpo", ["policy.frozen=['*.layers.1.*', '*.norm.*']"], "reference"),
        ("rm", ["policy.lora.rank=2"], "policy's gradient"),
        ("sft", ["policy.chat_template=chatml", "policy.lora.rank=2"], "loading"),
        ("ppo", ["ppo.critic_warmup=5", "ppo.global_batch_size=4", "ppo.entropy_coeff=0.1"], "critic's gradient"),
        ("distill", ["distill.teacher.model_name=TEACHER"], "teacher"),
        ("distill", ["distill.teacher={hint: '{prompt} {answer}', divergence: js}", "policy.lora.rank=2"], "teacher"),
        ("sft", ["sft.teacher.model_name=TEACHER", "sft.teacher.hint='{prompt} {response}'"], "teacher"),
        ("kto", [], "reference"),
        ("grpo", ["grpo.dynamic_sampling.mode=filter", "grpo.kl_coeff=0.1", "grpo.reference.refresh=9"], "reference"),
        ("eval", ["eval.metrics=[exact_match]"], "engine"),
    ],
)
def test_every_algorithm_passes(rehearse, tiny_model, algorithm, overrides, check):
    overrides = [override.replace("TEACHER", tiny_model("qwen3")) for override in overrides]
    assert f"- {check}: " in rehearse(algorithm, *overrides)["Passed"]


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_passes(rehearse, family_model, family):
    assert "- weight sync: " in rehearse("grpo", f"policy.model_name={family_model(family)}")["Passed"]


@pytest.mark.slow
@pytest.mark.vision
def test_images_pass(rehearse, tiny_vlm, tmp_path):
    for index in range(2):
        picture(index).save(tmp_path / f"{index}.png")
    rows = [{"prompt": f"<image><image>{i}?", "images": ["0.png", "1.png"], "response": str(i)} for i in range(8)]
    data = write_rows(tmp_path / "images.jsonl", rows)
    overrides = [f"policy.model_name={tiny_vlm('qwen2_5_vl')}", f"data.dataset_name={data}"]
    assert "- policy's gradient: " in rehearse("sft", *overrides)["Passed"]


@pytest.mark.slow
def test_runs_adapters_and_urls_give_only_their_configs(rehearse, stage, tmp_path, monkeypatch):
    reward_model = train(stage("rm", "policy.lora.rank=2")).log_dir
    adapter = export(train(stage("sft", "policy.lora.rank=2")).checkpoint, tmp_path / "adapter", adapter=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "downloads"))
    found = rehearse("grpo", f"policy.model_name=file://{adapter}", f"grpo.env.reward=model:file://{reward_model}")
    assert "the reward is a random LlamaForSequenceClassification" in found["Passed"]
    assert "the adapter that it starts from" in found["Not covered"]
    assert list((tmp_path / "downloads").rglob("adapter_config.json"))
    assert not list((tmp_path / "downloads").rglob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.megatron
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_every_gpu_recipe_passes(recipe, public_data, tmp_path):
    write_stand_ins(tmp_path, public_data, [recipe])
    found = in_a_process(["rehearse", algorithm_of(recipe), "--config", recipe], status=0, cwd=tmp_path)
    assert "built-in engine" not in found["Not covered"]
    assert not (tmp_path / "results").exists()
