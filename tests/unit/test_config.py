import json
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import jsonschema
import pytest
import yaml

from nemo_rl import UserError, load_config
from nemo_rl.cli import main
from nemo_rl.config.schema import SCHEMA_FILE

ROOT = Path(__file__).parents[2]
REQUIRED = ["policy.model_name=m", "data.dataset_name=d"]


def load(*overrides, path=None):
    return load_config("grpo", path, [*REQUIRED, *overrides])


def test_later_files_and_overrides_win_and_interpolation_comes_last(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("name: run-${seed}\nseed: 1\ngrpo: {clip_ratio: 0.1, kl_coeff: 0.5}")
    (tmp_path / "base/b.yaml").write_text("defaults: a.yaml\ngrpo: {clip_ratio: 0.3, entropy_coeff: 0.7}")
    (tmp_path / "c.yaml").write_text("grpo: {entropy_coeff: 0.8}")
    (tmp_path / "run.yaml").write_text("defaults: [base/b.yaml, c.yaml]\nseed: 2\nlogger:")
    config = load("seed=3", path=tmp_path / "run.yaml")
    assert (config.grpo.kl_coeff, config.grpo.clip_ratio, config.grpo.entropy_coeff) == (0.5, 0.3, 0.8)
    assert config.save_dir == Path("results/run-3/checkpoints")


def test_an_empty_heading_keeps_what_it_inherits(tmp_path):
    (tmp_path / "base.yaml").write_text("generation: {top_k: 3}\ngrpo: {env: {num_workers: 7}}")
    (tmp_path / "run.yaml").write_text("defaults: base.yaml\ngeneration:\n  # top_k: 4\ngrpo:\n  env:\n")
    config = load(path=tmp_path / "run.yaml")
    assert (config.generation.top_k, config.grpo.env.num_workers) == (3, 7)


@pytest.mark.parametrize("text", ["Answer after #### please", "1.10", "010", "12:30", "no", "a: b", r"[x] \boxed{}"])
def test_text_is_taken_as_typed(text):
    assert load(f"data.system_prompt={text}").data.system_prompt == text
    assert load(f"data.system_prompt='{text}'").data.system_prompt == text


def test_values_are_converted_and_a_windows_file_reads_alike(tmp_path):
    text = 'cluster:\n  gpus_per_node: "4"\n  num_nodes: 1.0\ngrpo:\n  learning_rate: 1e-4\n  mixed_precision: "true"\n'
    (tmp_path / "run.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = load(path=tmp_path / "run.yaml")
    assert (config.cluster.gpus_per_node, config.cluster.num_nodes) == (4, 1)
    assert (config.grpo.learning_rate, config.policy.precision) == (1e-4, "bf16")
    assert load("policy.precision=fp32", path=tmp_path / "run.yaml").policy.precision == "fp32"
    assert load("policy.mixed_precision=false", path=tmp_path / "run.yaml").policy.precision == "fp32"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grpo.lerning_rate=1"], "grpo.lerning_rate: unknown key; did you mean grpo.learning_rate?"),
        (["policy.learning_rate=1"], "did you mean grpo.learning_rate?"),
        (["genration.top_p=1"], "did you mean generation.top_p?"),
        (["grpo.learning_rate=fast"], "grpo.learning_rate: Input should be a valid number"),
        (["grpo.learning_rate=.nan"], "grpo.learning_rate"),
        (["grpo.learning_rate=true"], "grpo.learning_rate: this is not a true-or-false option"),
        (["cluster.num_nodes=1.5"], "cluster.num_nodes"),
        (["grpo.num_generations_per_prompt=1"], "grpo.num_generations_per_prompt"),
        (["grpo.global_batch_size=100"], "global_batch_size (100) must divide the 256 samples"),
        (["grpo.micro_batch_size=3"], "micro_batch_size (3) must divide"),
        (["grpo.micro_batch_size=4", "policy.max_tokens_per_micro_batch=9"], "policy.max_tokens_per_micro_batch"),
        (["grpo.warmup_steps=1", "grpo.warmup_ratio=0.1"], "not both"),
        (["policy.precision=fp32", "grpo.mixed_precision=true"], "contradicts policy.precision=fp32"),
        (["policy.mixed_precision=false", "grpo.mixed_precision=true"], "contradicts"),
        (["name=${nowhere}"], "name: Interpolation key 'nowhere' not found"),
        (["grpo=3"], "grpo: this is a section"),
        (["run.yaml"], "--config"),
        (["grpo.env.reward_kwargs.api_key=<hidden>"], "api_key was hidden"),
        (["data.dataset_name=[a"], "data.dataset_name: the value is not valid YAML"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError) as caught:
        load(*overrides)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: run.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "gone.yaml.*run.yaml"),
        ("seed: 1\n  name: x: y", "line 2"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- seed", "key: value"),
        ("a0: x\n" + "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(40)), "over 1000 references"),
        ("a: " + "[" * 5000 + "]" * 5000, "run.yaml"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)), "run.yaml"),
    ],
    ids=["cycle", "parent", "syntax", "duplicate", "list", "references", "deep", "aliases"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s){message}"):
        load(path=tmp_path / "run.yaml")


def test_the_command_prints_a_config_that_loads_again_without_torch(tmp_path):
    script = "import sys; from nemo_rl.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = ["config", "grpo", "seed=7", "--config", ROOT / "examples/configs/grpo_math_1B.yaml", "name=x"]
    printed = subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True).stdout
    (tmp_path / "again.yaml").write_bytes(printed)
    assert load_config("grpo", tmp_path / "again.yaml") == load_config("grpo", arguments[4], ["seed=7", "name=x"])


def test_the_printed_config_is_utf_8_in_any_locale(tmp_path):
    with (tmp_path / "printed.yaml").open("w", encoding="ascii") as output, redirect_stdout(output):
        assert main(["config", "grpo", *REQUIRED, "data.system_prompt=café"]) == 0
    assert load_config("grpo", tmp_path / "printed.yaml").data.system_prompt == "café"


def test_a_mistake_exits_with_2(capsys):
    assert main(["config", "grpo"]) == 2
    assert "policy.model_name: this key is required" in capsys.readouterr().err


def test_secrets_are_not_printed():
    config = load("grpo.env.reward_kwargs={api_key: hunter2, headers: {Authorization: hunter2}, max_tokens: 5}")
    assert config.grpo.env.reward_kwargs["api_key"] == "hunter2"
    assert "hunter2" not in config.to_yaml()
    assert yaml.safe_load(config.to_yaml())["grpo"]["env"]["reward_kwargs"]["max_tokens"] == 5


@pytest.mark.parametrize("path", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    algorithm = "grpo" if "defaults: grpo_" in path.read_text() else path.stem.split("_")[0]
    assert load_config(algorithm, path).policy.model_name


def test_the_generated_files_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    contents = runpy.run_path(ROOT / "docs/generate.py")["contents"]()
    stale = [path.name for path, text in contents.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run: python docs/generate.py"


def test_the_schema_does_not_depend_on_which_package_first_wrote_a_literal():
    enums = re.findall(r'"enum":(\[.*?\])', SCHEMA_FILE.read_text(encoding="utf-8"))
    assert '["left","right"]' in enums
    assert all(values == sorted(values, key=str) for values in map(json.loads, enums))


def test_the_examples_name_the_schema_and_it_refuses_what_the_loader_does():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_bytes()))
    for path in (ROOT / "examples/configs").rglob("*.yaml"):
        named = path.read_text().partition("# yaml-language-server: $schema=")[2].partition("\n")[0]
        assert (path.parent / named).resolve() == SCHEMA_FILE.resolve(), path
        validator.validate(yaml.safe_load(path.read_text()))
    validator.validate({"sft": {"learning_rate": "1e-4", "mixed_precision": "true"}, "seed": "${x}", "logger": None})
    for wrong in [{"grpo": {"lerning_rate": 1}}, {"policy": {"precision": "fp8"}}, {"seed": "many"}, {"extra": 1}]:
        assert not validator.is_valid(wrong), wrong


@pytest.mark.parametrize("command", ["eval", "generate"])
def test_an_environment_s_own_tasks_are_the_default_rows(command):
    base = ["policy.model_name=m", "eval.env.name=verifiers", "eval.env.verifiers.id=sums"]
    assert load_config(command, overrides=base).data.dataset_name == "generated:environment"
    assert load_config(command, overrides=[*base, "eval.dataset_name=rows.jsonl"]).data.dataset_name is None
    with pytest.raises(UserError, match=r"data\.system_prompt: a verifiers environment has its own prompts"):
        load_config(command, overrides=[*base, "data.system_prompt=Hi"])
