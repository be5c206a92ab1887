"""Recipes in each library's style, with their own files, imported and trained."""

import asyncio
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl import load_config, train
from nemo_rl.cli import main
from nemo_rl.compat.nemo import rewards as nemo_rewards
from nemo_rl.compat.nemo import rows as nemo_rows
from nemo_rl.compat.verl.scorers import by_data_source
from nemo_rl.models.huggingface import shapes_of, skeleton
from tests.support.family_cases import family_config
from tests.support.runs import read_rows, write_rows
from tests.support.scripted import call, observations, task, theatre

VERL = """set -x
DATA=${DATA:-$PWD}
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    data.train_files=$DATA/train.parquet data.val_files=$DATA/train.parquet \\
    data.train_batch_size=1024 data.max_response_length=1024 data.filter_overlong_prompts=True \\
    actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct actor_rollout_ref.actor.use_kl_loss=True \\
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=5 trainer.logger=console "$@"
"""
SKYRL = """: "${GPUS:=4}"
uv run --isolated -m skyrl.train.entrypoints.main_base data.train_data="['train.parquet']" \\
  data.val_data="['train.parquet']" trainer.placement.policy_num_gpus_per_node=$GPUS trainer.logger=console \\
  generator.inference_engine.num_engines=$GPUS generator.inference_engine.backend=vllm environment.env_class=gsm8k $@
"""
NEMO = """
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16, use_leave_one_out_baseline: true}
loss_fn: {reference_policy_kl_penalty: 0.01, ratio_clip_min: 0.2, ratio_clip_max: 0.2, token_level_loss: true}
policy: {model_name: Qwen/Qwen2.5-1.5B, precision: bfloat16, generation: {backend: vllm, temperature: 1.0}}
data:
  train: {dataset_name: ResponseDataset, data_path: train.parquet, input_key: question, output_key: answer}
  validation: {dataset_name: ResponseDataset, data_path: train.parquet}
env: {math: {math_verify_impl: hf_math_verify, num_workers: 1}}
"""
CLASSES = """
import json, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, config, **kwargs):
        self.count, self.tokenizer = config.get("count") + config.max_prompt_length * 0, tokenizer
    def __len__(self):
        return self.count
    def __getitem__(self, i):
        return {"input_ids": torch.tensor(self.tokenizer.encode(f"row {i}")), "ground_truth": str(i)}

class Backwards:
    def __init__(self, data_source, data_config):
        self.rows = list(range(data_config.count))[::-1]
    def __iter__(self):
        return iter(self.rows)
    def update(self, indices, metrics):
        json.dump([metrics[i]["reward"] for i in indices], open("told.json", "w"))

class Echo:
    def __init__(self, config, tool_schema):
        self.words = f"{tool_schema.function.name} {config['mark']}"
    async def create(self, instance_id=None, create_kwargs=None):
        return create_kwargs["id"], None
    async def execute(self, instance_id, parameters):
        return f"{self.words} {instance_id} {parameters['text']}", 0.0, {}
"""
TOOLS = """
tools:
  - class_name: mine.Echo
    config: {type: native, mark: "!"}
    tool_schema:
      function: {name: echo, description: Echo, parameters: {type: object, properties: {text: {type: string}}}}
  - class_name: verl.tools.gsm8k_tool.Gsm8kTool
    config: {type: native}
    tool_schema:
      function: {name: check, parameters: {type: object, properties: {answer: {type: string}}}}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_model):
    """Import a recipe, and train it with other sizes, another model and another cluster."""
    monkeypatch.chdir(tmp_path)
    sizes = ["num_prompts_per_step=2", "num_generations_per_prompt=2", "global_batch_size=2", "max_num_steps=1"]
    small = [*(f"grpo.{size}" for size in sizes), "generation.max_new_tokens=4", "data.max_prompt_length=100"]
    small += ["policy.max_seq_len=120", f"policy.model_name={tiny_model()}", "cluster.gpus_per_node=0"]

    def run(name, text, *arguments):
        Path(name).write_text(text)
        assert main(["import", name, *arguments, "-o", "ours.yaml"]) == 0
        return train(load_config("grpo", "ours.yaml", small))

    return run


def write_parquet(row):
    pq.write_table(pa.Table.from_pylist([row(f"{i} + 1?", str(i + 1)) for i in range(4)]), "train.parquet")


def verl_row(question, answer):
    truth = {"style": "rule", "ground_truth": answer}
    prompt = [{"role": "user", "content": question}]
    return {"data_source": "openai/gsm8k", "prompt": prompt, "reward_model": truth, "extra_info": {"answer": "#### 0"}}


def skyrl_row(question, answer):
    truth = {"method": "rule", "ground_truth": answer}
    return {"prompt": [{"role": "user", "content": question}], "env_class": "gsm8k", "reward_spec": truth}


@pytest.mark.parametrize(
    ("name", "text", "row"),
    [
        ("verl.sh", VERL, verl_row),
        pytest.param("skyrl.sh", SKYRL, skyrl_row, marks=pytest.mark.agents),
        ("nemo.yaml", NEMO, lambda question, answer: {"question": question, "answer": f"So.\n#### {answer}"}),
    ],
    ids=["verl", "skyrl", "nemo"],
)
def test_a_gsm8k_recipe_trains(run, name, text, row):
    write_parquet(row)
    result = run(name, text)
    assert result.metrics[-1]["val/count"] == 4 and "train/kl" in result.metrics[-1]
    rollouts = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    assert len(rollouts) == 4 and all(f"{int(own['answer']) - 1} + 1?" in own["prompt"] for own in rollouts)


def test_nemo_rls_gdpo_recipe_trains_on_its_three_rewards(run):
    write_parquet(lambda question, answer: {"question": question, "answer": answer})
    result = run("nemo.yaml", NEMO, "data.default.env_name=math_multi_reward", "grpo.adv_estimator.name=gdpo")
    assert {f"train/reward/{part}" for part in ("correctness", "format", "integer")} <= set(result.metrics[-1])


@pytest.fixture
def import_for(tmp_path, monkeypatch, capsys):
    """Import the NeMo RL recipe for a model, and return the status and what was said."""
    monkeypatch.chdir(tmp_path)
    Path("nemo.yaml").write_text(NEMO)

    def import_for(model, *arguments):
        sizes = ["cluster.gpus_per_node=8", "policy.max_total_sequence_length=128"]
        status = main(
            ["import", "nemo.yaml", f"policy.model_name={model}", *sizes, *arguments, "-o", "o.yaml", "--force"]
        )
        return status, capsys.readouterr().err

    return import_for


@pytest.mark.parametrize(
    ("family", "argument", "refusal"),
    [
        ("llama", "policy.dtensor_cfg.tensor_parallel_size=2", None),
        ("llama", "policy.megatron_cfg={enabled:true,tensor_model_parallel_size:4}", None),  # it has 2 key heads
        ("nemotron_h", "policy.megatron_cfg={enabled:true,expert_model_parallel_size:4}", None),
        ("llama", "policy.dtensor_cfg.expert_parallel_size=2", "the model has no experts"),
        ("llama", "policy.generation.vllm_cfg.tensor_parallel_size=8", "cannot share 4 query and 2 key heads"),
        ("llama", "policy.max_total_sequence_length=512", "the model's context has 256 tokens"),
    ],
)
def test_a_config_is_said_to_run_only_if_a_plan_accepts_it(import_for, family, argument, refusal, capsys):
    status, said = import_for("model", argument)
    assert (status, "Run it with" in said) == (0, False)
    assert "nemo-rl plan grpo --config o.yaml" in said

    family_config(family).save_pretrained("model")
    if refusal:
        assert main(["plan", "grpo", "--config", "o.yaml"]) == 2
        assert refusal in capsys.readouterr().err
    status, said = import_for("model", argument)
    if refusal:
        assert status == 2 and refusal in said and f"(from {argument.partition('=')[0]}" in said
    else:
        assert status == 0 and "Run it with" in said
        assert main(["plan", "grpo", "--config", "o.yaml"]) == 0


def test_a_model_in_the_hubs_cache_is_planned_without_asking_the_hub(import_for, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--some--model"
    family_config("llama").save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.HfApi.resolve_revision", lambda *_, **__: pytest.fail("the Hub was asked"))
    assert "Run it with" in import_for("some/model")[1]
    assert load_config("grpo", "o.yaml").policy.model_name == "some/model"


def test_a_models_own_code_is_not_run_by_the_import(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own").mkdir()
    Path("own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    Path("own/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    Path("run.sh").write_text(VERL)
    assert main(["import", "run.sh", "actor_rollout_ref.model={path:own,trust_remote_code:true}", "-o", "o.yaml"]) == 0
    assert "only partly checked" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("family", "router"),
    [("qwen3_moe", "mlp.gate.weight"), ("gpt_oss", "mlp.router.weight"), ("nemotron_h", "mixer.gate.weight")],
)
def test_frozen_routers_are_those_of_the_family(import_for, family, router):
    config = family_config(family)
    config.save_pretrained("model")
    assert import_for("model", "policy.megatron_cfg={enabled:true,freeze_moe_router:true}")[0] == 0
    patterns = load_config("grpo", "o.yaml").policy.frozen
    frozen = [name for name in shapes_of(skeleton(config)) if any(fnmatchcase(name, own) for own in patterns)]
    assert {name.split(".", 3)[3] for name in frozen} == {router}


@pytest.mark.parametrize(
    ("response", "dapo", "correctness", "integer", "form"),
    [
        ("<think>a\nb</think>\n<answer> 34 </answer>", 0, 1, 1, 1),
        ("<think>a</think><answer>34.0</answer>", 0, 0, 0, 0),
        ("<think><answer>34</answer></think>\n<answer>35</answer>", 0, 0, 1, 0),
        (r"so \boxed{34}", 0, 0, 0, 0),
        (r"Answer: $\boxed{34}$", 1, 0, 0, 0),
    ],
)
def test_nemo_rls_rewards(response, dapo, correctness, integer, form):
    assert nemo_rewards.dapo_reward(response, 34) == dapo
    assert nemo_rewards.correctness_reward(response, 34) == correctness
    assert nemo_rewards.integer_reward(response) == integer
    assert nemo_rewards.format_reward(response) == form


def test_verls_classes_and_reward_file_work_unchanged(run):
    Path("mine.py").write_text(CLASSES)
    Path("score.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    return {'score': int(ground_truth) + bonus}"
    )
    own = ["data.custom_cls.path=mine.py", "data.custom_cls.name=Rows", "+data.count=6"]
    own += ["data.sampler.class_path=mine.py", "data.sampler.class_name=Backwards"]
    result = run("run.sh", VERL, *own, "custom_reward_function={path:score.py,reward_kwargs:{bonus:10}}")
    assert json.loads(Path("told.json").read_text()) == [15, 14]
    assert "row 5" in read_rows(result.log_dir / "rollouts/step_1.jsonl")[0]["prompt"]


def test_verls_tool_file_works_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"mine.py": CLASSES, "tools.yaml": TOOLS, "run.sh": VERL}.items():
        Path(name).write_text(text)
    assert (
        main(["import", "run.sh", "actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml", "-o", "o.yaml"])
        == 0
    )
    given = {"echo": {"create_kwargs": {"id": "i7"}}, "check": {"create_kwargs": {"ground_truth": "42"}}}
    with theatre(tools=load_config("grpo", "o.yaml").grpo.env.tools) as play:
        lines = call("echo", text="hi"), call("check", answer="42"), "Done."
        episode = play.play(*lines, on=task(answer="42", extra_info={"tools_kwargs": given}))
    assert observations(episode) == ["echo ! i7 hi", "Current parsed answer='#### 42' reward=1.0"]


def test_the_documented_minimal_config_trains(public_data, tmp_path, tiny_model, monkeypatch):
    if not (document := public_data.parent / "reference/nemo-rl-configuration.md").exists():
        pytest.skip("the libraries' documents are not beside the data sets")
    monkeypatch.chdir(tmp_path)
    Path("minimal.yaml").write_text(re.search(r"(?s)### Minimal.*?```yaml\n(.*?)```", document.read_text())[1])
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {i}", "response": str(i)} for i in range(40)])
    overrides = [f"policy.model_name={tiny_model()}", f"data.dataset_name={rows}", "cluster.gpus_per_node=0"]
    assert train(load_config("sft", "minimal.yaml", overrides)).metrics[-1]["step"] == 2


TESTS = json.dumps({"inputs": ["1\n", "2\n", "3\n", "4\n"], "outputs": ["2\n", "4\n", "6\n", "0\n"]})


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        ("openai/gsm8k", "#### 3\n#### 1,000", "1000", 1),
        ("openai/gsm8k", "The answer is 42", "42", 0),
        ("openai/gsm8k", "#### 42.0", "42", 0),
        ("openai/gsm8k", "#### 42" + " " * 300, "42", 0),
        ("lighteval/MATH", r"\boxed{1} or \boxed{x = \dfrac12}", "0.5", 1),
        ("lighteval/MATH", "2", "2", 0),
        ("math_dapo", r"answer: $\boxed{1,234}$ dollars", "1234", 1),
        ("aime2024", "Answer: 33", "34", -1),
        ("aime2024", r"so \boxed{34}", "34", 1),
        ("numina_olympiads", r"\boxed{\sqrt{4}}", "2", 1),
        ("hiyouga/geometry3k", r"<think>.</think>\boxed{3}", "4", 0.1),
        ("searchR1_nq", "<answer>x</answer><answer> The Hague! </answer>", {"target": ["Paris", "hague"]}, 1),
        pytest.param("apps", "```python\nprint(2 * int(input()))\n```", TESTS, 0.75, marks=pytest.mark.sandbox),
    ],
)
def test_verls_scorers(source, response, truth, score):
    assert asyncio.run(by_data_source(source, response, truth))["score"] == score


def test_nemo_rls_data_sets_become_rows(tmp_path):
    context = [{"role": "user", "content": "?"}]
    pairs = [{"context": context, "response1": "a", "response2": "b", "overall_preference": p} for p in (-2, 0, 1)]
    write_rows(tmp_path / "train.jsonl", pairs)
    assert [row["chosen"] + row["rejected"] for row in nemo_rows.helpsteer3(f"{tmp_path}:train")] == ["ab", "aa", "ba"]
    write_rows(tmp_path / "test.jsonl", [{"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}])
    assert list(nemo_rows.squad(f"{tmp_path}:test")) == [{"system": "c", "prompt": "q", "response": "a"}]
    ranked = [{"context": context, "completions": [{"rank": 1, "completion": "b"}, {"rank": 0, "completion": "a"}]}]
    assert next(nemo_rows.ranked(str(write_rows(tmp_path / "ranked.jsonl", ranked))))["chosen"] == "a"


def test_the_rewrites_in_the_migration_page_run(toy, tmp_path):
    page = (Path(__file__).parents[2] / "docs/from_verl.md").read_text()
    (file := tmp_path / "rewrites.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    pq.write_table(
        pa.Table.from_pylist([{"problem": f"{i}?", "answer": "zzz"} for i in range(3)]), tmp_path / "p.parquet"
    )
    own = [f"data.dataset_name={tmp_path}/p.parquet", "data.val_dataset_name=null", f"data.dataset_class={file}:rows"]
    own += [f"data.sampler={file}:Hardest", f"grpo.env.reward={file}:compute_score", "grpo.env.reward_scope=batch"]
    assert train(toy(*own)).metrics[-1]["train/reward"] == 0
    with theatre(tools=[f"{file}:check"], user={"function": f"{file}:user"}) as play:
        episode = play.play("1", call("check", answer="7"), "7", on=task(answer="7"))
    assert observations(episode) == ["That is wrong. Try again.", "Right."]
