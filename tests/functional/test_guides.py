"""The manual as it is written: every guide runs for two steps on a tiny model, and every config is valid."""

import json
import math
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import transformers
import yaml

import nemo_rl
from nemo_rl import load_config
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.cpu_kernels import vllm_settings
from tests.support.hub import logged_in_hub
from tests.support.manual import BLOCKS, PAGES, ROOT, Reader, save_guesser
from tests.support.models import load_plain
from tests.support.runs import demonstrations, labelled, pairs, read_rows, say, write_rows

# Pages and sections that no test here follows. Their commands and YAML are still validated.
NOT_FOLLOWED = {
    "clusters.md#roles-with-gpus-of-their-own": "needs three nodes of GPUs",
    "endpoint.md#access-and-limits": "would listen beyond loopback",
    "engines.md#replicas": "needs 8 GPUs",
    "evaluation.md#lm-evals-benchmarks": "needs data sets on the Hub; test_lm_eval.py runs local tasks",
    "environments.md#openenv": "needs a server; test_openenv.py trains on the example's",
    "environments.md#verifiers": "builds a Python environment; test_verifiers.py trains on its config",
    "methods.md#against-verl": "a benchmark, which installs verl",
    "chats.md": "has no command; test_chat_cases.py follows it",
    "files.md": "has no command; test_sources.py, test_tables.py and test_data_files.py follow it",
    "math.md": "names a test and a benchmark",
    "rehearsal.md": "names models on the Hub; test_rehearse.py runs its recipes on stand-ins",
    "serving.md": "its commands wait for a user; test_serving.py runs them",
    "sglang.md": "needs a GPU or a running server; test_sglang.py and test_engine_urls.py stand in for those",
    "slurm.md": "needs nodes of GPUs; test_slurm.py runs its script",
    "tracking.md": "needs an account or Nsight, but for the report; test_trackers.py runs the clients",
    "from_trl.md": "test_imported_from_trl.py runs its config",
    "tracking.md#watching-a-run": "serves until it is stopped; test_live_report.py runs the command",
    "from_verl.md": "test_imported_runs.py runs its code",
    **dict.fromkeys(
        ["from_nemo_rl.md", "from_skyrl.md", "options.md", "api.md", "runs.md", "families.md"], "a reference"
    ),
    **dict.fromkeys(["architecture.md", "contributing.md", "hardware.md", "performance.md"], "about the project"),
    **dict.fromkeys(["glossary.md", "troubleshooting.md"], "has no example"),
}
FOLLOWED = set()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = "grpo.env.reward=my_reward.py:reward"  # the math reward takes a second to start
LN_2 = pytest.approx(math.log(2), abs=1e-5)
PROBLEMS = [{"question": f"What is 30 + {n}?", "answer": 30 + n} for n in range(30, 50)]


def follows(address):
    """The test's `guide` is this section, or this page without the sections that are named on their own."""
    FOLLOWED.add(address)
    return pytest.mark.parametrize("guide", [address], indirect=True)


def blocks_at(address):
    named = FOLLOWED | NOT_FOLLOWED.keys()
    return [block for block in BLOCKS if address == (block.address if block.address in named else block.page)]


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(target)


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The working folder has the examples, and the `my.yaml` that the manual has its reader write."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("JUDGE_URL", "http://127.0.0.1:9/v1")
    for key in ("JUDGE_KEY", "POLICY_KEY", "TICKETS_KEY"):
        monkeypatch.setenv(key, "a key of some length")
    for folder in ("examples", "tests"):
        link(folder, ROOT / folder)
    Path("my.yaml").write_text(next(block.text for block in BLOCKS if block.file == "my.yaml"))


@pytest.fixture
def guide(request, clone, guesser, capsys):
    link(SMOL, guesser)  # a folder wins over a Hub id
    write_rows(Path("chats.jsonl"), [{"messages": [say("user", f"{n}?"), say("assistant", "70")]} for n in range(40)])
    write_rows(Path("pairs.jsonl"), pairs(40))
    Path("my_reward.py").write_text("def reward(response):\n    return float(response.startswith('7'))\n")
    return Reader(blocks_at(request.param), capsys)


def learns(run):
    return max(run.column("train/grad_norm")) > 0


def test_every_page_is_followed_or_excused():
    named = FOLLOWED | NOT_FOLLOWED.keys()
    assert {name for name in named if "#" not in name} == set(PAGES)
    assert [name for name in named if ("#" in name or name in FOLLOWED) and not blocks_at(name)] == []
    assert not FOLLOWED & NOT_FOLLOWED.keys()


def test_every_training_command_is_a_valid_config(clone):
    for block in BLOCKS:
        if block.file:
            Path(block.file).write_text(block.text)
    names = "|".join(ALGORITHMS)
    pattern = rf"(?m)(?:nemo-rl (?:plan |config |download |rehearse )?({names})\b|examples/run_(({names})\w*)\.py)(.*)"
    commands = [found for block in BLOCKS for found in re.findall(pattern, block.text.replace("\\\n", ""))]
    assert len(commands) > 50
    for named, script, of_script, rest in commands:
        words = shlex.split(rest, comments=True)
        file = f"examples/configs/{script}.yaml" if script else None
        if "--config" in words:
            file = words[words.index("--config") + 1]
            file = file if file.startswith("examples/") or Path(file).exists() else "my.yaml"
        assert load_config(named or of_script, file, [word for word in words if "=" in word]).policy.model_name


def test_every_yaml_block_and_example_is_a_valid_config(clone):
    for name in ("base.yaml", "cluster.yaml"):
        shutil.copy("my.yaml", name)
    files = sorted(Path("examples/configs").rglob("*.yaml"))
    for index, block in enumerate(BLOCKS):
        # The tools' file is run below, a RayJob's entry point is among the commands, and TRL's config is imported.
        others = {"mcpServers", "apiVersion", "model_name_or_path"}
        if block.language == "yaml" and not (keys := yaml.safe_load(block.text).keys()) & others:
            files.append(Path(f"{block.address}-{index}.yaml"))
            files[-1].write_text("defaults: my.yaml\n" * ("defaults" not in keys) + block.text)
    assert len(files) > 40
    for file in files:
        algorithm = next((key for key in yaml.safe_load(file.read_text()) if key in ALGORITHMS), "grpo")
        assert load_config(algorithm, file).policy.model_name


@follows("README.md")
def test_the_quick_start_and_the_chain_of_stages(guide):
    for name in ("problems.csv", "test.csv"):
        Path(name).write_text("question,answer\n" + "".join("{question},{answer}\n".format(**row) for row in PROBLEMS))
    quick_start, sft, dpo, grpo, evaluation = guide.follow()
    assert "val/accuracy" in quick_start.steps[-1] and (quick_start.folder / "model/model.safetensors").exists()
    assert learns(sft) and learns(dpo) and learns(grpo)
    assert dpo.column("train/loss")[0] == LN_2
    assert all(row["reward"] == row["response"].startswith("7") for row in grpo.rollouts)
    assert evaluation.metrics[0]["val/count"] == len(PROBLEMS)
    assert not load_plain("my-model").lm_head.weight.equal(load_plain(SMOL).lm_head.weight)


@follows("supervised.md")
def test_sft_preferences_and_reward_models(guide):
    write_rows(Path("labelled.jsonl"), labelled(40))
    *runs, simpo, orpo, kto = guide.follow()
    assert [run.config.algorithm for run in runs] == ["sft", "dpo", "rm"] * 2
    assert all(learns(run) and math.isfinite(run.steps[-1]["val/loss"]) for run in runs)
    assert [run.column("train/loss")[0] for run in runs if run.config.algorithm != "sft"] == [LN_2] * 4
    assert learns(simpo) and learns(orpo) and learns(kto)
    assert kto.column("train/loss")[0] == pytest.approx(0.5, abs=1e-5)


@follows("rl.md")
def test_grpo_and_ppo(guide):
    grpo, ppo = guide.follow()
    assert grpo.column("train/kl")[0] == pytest.approx(0, abs=1e-6)
    assert all(map(math.isfinite, ppo.column("train/value_loss")))


@pytest.mark.slow
@follows("rl.md#the-gpu-recipes")
def test_the_gpu_recipe_on_a_cpu(guide):
    Path("gsm8k").mkdir()
    for split, rows in [("train", PROBLEMS[:15]), ("test", PROBLEMS[15:])]:
        write_rows(Path(f"gsm8k/{split}.jsonl"), [row | {"answer": f"So.\n#### {row['answer']}"} for row in rows])
    (recipe,) = guide.follow()
    assert {int(row["answer"]) for row in recipe.rollouts} <= set(range(60, 75))


@pytest.mark.slow
@follows("rl.md#asynchronous-training")
def test_asynchronous_training(guide):
    (run,) = guide.follow()
    assert run.column("train/staleness_max") == [0, 1]


@follows("methods.md")
def test_a_recipe(guide):
    (dapo,) = guide.follow()
    assert learns(dapo) and min(dapo.column("train/sampling_rounds")) > 1


@follows("distillation.md")
def test_distillation(guide, guesser):
    teacher = load_plain(guesser)
    teacher.model.norm.weight.data /= 2
    for name in ("TEACHER", "HuggingFaceTB/SmolLM2-360M-Instruct"):
        teacher.save_pretrained(shutil.copytree(guesser, name))
    link("STUDENT", guesser)
    write_rows(Path("prompts.jsonl"), [{"prompt": row["question"]} for row in PROBLEMS])
    *students, hinted = guide.follow()
    assert [learns(run) and min(run.column("train/teacher_kl")) > 0 for run in students] == [True] * 3
    assert hinted.config.teacher.hint.startswith("{prompt} ") and len(hinted.column("train/teacher_kl")) == 2


@follows("training.md")
def test_batch_sizes_and_schedules(guide):
    (run,) = guide.follow()
    assert run.column("train/learning_rate") == pytest.approx([5e-5 / 4, 5e-5 / 2])


@follows("optimizers.md")
def test_optimizers(guide):
    muon, lean = guide.follow()
    assert learns(muon) and learns(lean)
    assert muon.column("train/loss")[1] != lean.column("train/loss")[1]


@follows("evaluation.md")
def test_evaluation(guide, guesser):
    link("results/sft", guesser)
    write_rows(Path("aime24.jsonl"), PROBLEMS[:12])
    write_rows(Path("amc23.jsonl"), PROBLEMS[12:])
    example, both, loss = guide.follow()
    assert loss.metrics[0]["val/perplexity"] > 1
    assert {"val/pass@4", "val/majority@4"} <= example.metrics[0].keys()
    assert [both.metrics[0][f"val/{name}/count"] for name in ("aime24", "amc23")] == [12, 8]
    assert both.metrics[0]["val/pass@16"] > both.metrics[0]["val/accuracy"] > 0
    custom = guide.run("nemo-rl eval --config custom-metrics.yaml name=custom data.dataset_name=amc23.jsonl").metrics[0]
    assert {"val/bleu", "val/loose_match", "val/mentions"} <= custom.keys() and custom["val/brevity"] == 1


@follows("evaluation.md#comparing-two-runs")
def test_comparing(guide, guesser, capsys):
    for name in ("sft", "grpo"):
        link(f"results/{name}", guesser)
    write_rows(Path("test.jsonl"), PROBLEMS)
    guide.follow(QUICK.replace("grpo", "eval"))
    assert re.search("accuracy .* no row differs", capsys.readouterr().out)


@follows("generating.md")
def test_generating(guide, guesser):
    link("results/sft", guesser)
    write_rows(Path("prompts.jsonl"), [{"prompt": "Which?"}])
    write_rows(Path("problems.jsonl"), PROBLEMS)
    *_, again, _ = guide.follow()
    assert len(read_rows(Path("responses.jsonl"))) == 1 and learns(again)
    assert {row["response"] == str(row["answer"]) for row in read_rows(Path("good.jsonl"))} == {True}


@follows("data.md")
def test_rows_a_reader_and_a_sampler(guide):
    (run,) = guide.follow()
    assert learns(run)
    Path("sums.txt").write_text("".join("{question} => {answer}\n".format(**row) for row in PROBLEMS))
    own = "data.dataset_name=sums.txt data.dataset_class=parts.py:read data.sampler=parts.py:Unsolved"
    run = guide.run(f"nemo-rl grpo --config my.yaml {QUICK} {own} grpo.num_prompts_per_step=20")
    drawn = {int(row["answer"]) for row in read_rows(run.folder / "rollouts/step_1.jsonl")}
    assert drawn < {row["answer"] for row in PROBLEMS}  # it draws with replacement


@follows("models.md")
def test_adapters(guide):
    _, evaluation = guide.follow(swaps={"run_eval.py": f"run_eval.py {QUICK.replace('grpo', 'eval')}"})
    assert json.loads(Path("my-adapter/adapter_config.json").read_text())["r"] == 16
    assert "Evaluating my-adapter" in evaluation.log
    run = guide.run("nemo-rl sft --config lora.yaml data.dataset_name=chats.jsonl generation.max_new_tokens=null")
    adapter = nemo_rl.export(run.folder, "narrow", adapter=True) / "adapter_model.safetensors"
    assert set(re.findall(rb"layers\.(\d)\.\w+\.(\w+)\.lora", adapter.read_bytes())) == {
        (b"1", b"q_proj"),
        (b"1", b"v_proj"),
    }


@follows("python.md")
def test_objects_from_python(guide):
    closure, loaded, two_rewards = guide.follow()
    assert learns(closure) and len({row["reward"] for row in closure.rollouts}) > 2
    assert learns(loaded) and loaded.config.policy.lora.rank == 4
    first = two_rewards.steps[0]
    assert first["train/reward"] == pytest.approx(first["train/reward/correct"] + first["train/reward/brief"] / 2)


@follows("rewards.md")
def test_rewards(guide):
    own, _, rlhf = guide.follow()
    assert own.column("train/reward/correct") == own.column("train/reward")
    assert len({row["reward"] for row in rlhf.rollouts}) > 2
    parts = "{short: {reward: parts.py:shortest, reward_scope: group}, sure: {reward: parts.py:no_hedging}}"
    run = guide.run(f"nemo-rl grpo --config my.yaml 'grpo.env.rewards={parts}' grpo.num_generations_per_prompt=2")
    assert min(run.column("train/reward/short")) >= 0.5 and run.column("train/reward/sure") == [1, 1]


@pytest.mark.slow
@follows("rewards.md#several-rewards")
def test_several_rewards(guide):
    guide.follow()
    Path("mine.py").write_text("run_tests = lambda: 3\nask_a_service = lambda: 5\n")
    rows = [PROBLEMS[0] | {"data_source": "gsm8k"}, {"question": "Sort it.", "data_source": "code"}]
    write_rows(Path("mixed.jsonl"), rows)
    small = "grpo.num_prompts_per_step=2 grpo.num_generations_per_prompt=2"
    run = guide.run(f"nemo-rl grpo --config several-rewards.yaml name=several data.dataset_name=mixed.jsonl {small}")
    assert {row["reward"] for row in run.rollouts if "Sort" in row["prompt"]} == {3 + 0.2 * 5}


@follows("custom.md")
def test_parts_of_your_own(guide):
    loss, preference, estimator = guide.follow(
        swaps={name: f"{name} {QUICK}" for name in ("=my-loss", "=my-estimator")}
    )
    assert preference.column("train/loss")[0] == pytest.approx(0.5, abs=1e-5) and learns(preference)
    assert min(loss.column("train/terms/spring")) > 0
    assert {row["advantage"] for row in estimator.rollouts} <= {-1, -0.5, 0, 0.5, 1} and learns(estimator)
    own = "policy.backend=parts.py:Backend generation.backend=parts.py:Engine policy.backend_kwargs.my_option=2"
    assert learns(guide.run(f"nemo-rl grpo --config my.yaml {QUICK} {own}"))


@follows("loops.md")
def test_a_loop_of_your_own(guide):
    (run,) = guide.follow(QUICK)
    assert run.column("train/seen") == [64, 128]
    assert min(run.column("train/kept")) > 0 and learns(run)


@follows("agents.md")
def test_an_environment_and_tools(guide):
    warm_up, lockers, guess, tools = guide.follow(swaps={"name=with-tools": f"name=with-tools {QUICK}"})
    assert learns(warm_up) and "look_up" in lockers.log
    assert min(guess.column("train/turns")) > 2 and "Lower." in json.dumps(guess.rollouts)
    assert "Get a locker's code." in tools.log and '"expression"' in tools.log


@pytest.mark.slow
@follows("agents.md#your-own-agent")
def test_an_agent(guide):
    write_rows(Path("problems.jsonl"), PROBLEMS)
    (run,) = guide.follow(
        "data.dataset_name=problems.jsonl", "data.dataset_cfg.max_samples=null", "grpo.num_prompts_per_step=10"
    )
    assert learns(run) and all(row["reward"] == (str(row["answer"]) in row["response"]) for row in run.rollouts)


@pytest.mark.slow
@pytest.mark.agents
@follows("agents.md#tool-files-and-mcp-servers")
def test_tool_files_and_mcp_servers(guide, monkeypatch):
    monkeypatch.setenv("TICKETS_KEY", "s3cret")
    Path("lockers.py").write_text(next(block.text for block in BLOCKS if block.file == "lockers.py"))
    Path("server.py").write_text(
        "from mcp.server import MCPServer\nserver = MCPServer('files')\n"
        "@server.tool()\ndef list_files() -> str:\n    return 'none'\nserver.run()\n"
    )
    Path("note.py").write_text(
        "import json\ndef note(task):\n    print(json.dumps(task.tools), file=open('offered', 'a'))"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        swaps = {":9000": f":{listener.getsockname()[1]}", "command: python": f"command: {sys.executable}"}
        command = [sys.executable, "tests/support/mcp_server.py", str(listener.fileno())]
        tickets = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        guide.follow("grpo.env.on_turn=note.py:note", swaps=swaps)
    finally:
        tickets.kill()
        tickets.wait()
    offered = Path("offered").read_text()
    assert all(f'"{tool}"' in offered for tool in ("locker_code", "list_files", "divide"))


@follows("environments.md")
def test_standard_environments(guide):
    (sql,) = guide.follow()
    assert "CREATE TABLE fruit" in sql.log
    own = "data.dataset_name=examples/agents/data/mix.jsonl grpo.num_generations_per_prompt=2"
    mix = guide.run(f"nemo-rl grpo --config environments.yaml {own}")
    assert {"train/env/sum/reward", "train/env/crate/reward"} <= mix.steps[0].keys()


@pytest.mark.slow
@follows("endpoint.md")
def test_the_endpoint(guide, capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = next(block for block in guide.blocks if block.language == "python")
    guide.blocks.remove(client)
    # A callback is a place from which to ask while the run is sure to be sampling.
    code = client.text.replace(":8000", f":{port}")
    Path("ask.py").write_text(f"def ask():\n    exec({code!r}, {{}})\n")
    small = "grpo.num_prompts_per_step=1", "grpo.num_generations_per_prompt=2"
    guide.follow(f"generation.endpoint.port={port}", "grpo.env.on_turn=ask.py:ask", *small)
    assert re.search(r"(?m)^\d\d step.1$", capsys.readouterr().out)


@pytest.mark.vision
@follows("vision.md")
def test_images_and_video(guide, tiny_vlm):
    import av

    from tests.support.vision import picture

    link("HuggingFaceTB/SmolVLM-256M-Instruct", tiny_vlm("idefics3"))
    tile = "{max_image_size: {longest_edge: 16}, size: {longest_edge: 16}, image_seq_len: 4}"  # the tiny model's
    (shapes,) = guide.follow(f"policy.processor_kwargs={tile}", "data.dataset_cfg.max_samples=16")
    assert all(len(row["media"]) == 1 for row in shapes.rollouts)

    for seed, name in enumerate(["before.png", "after.png", "cat.jpg"]):
        picture(seed).save(name)
    with av.open("match.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=2, width=24, height=16)
        for frame in [*(av.VideoFrame.from_image(picture(seed)) for seed in range(4)), None]:
            video.mux(stream.encode(frame))
    own = f"policy.model_name={tiny_vlm('qwen2_5_vl')} data.dataset_name=rows.jsonl grpo.num_prompts_per_step=3"
    rows = guide.run(f"nemo-rl grpo {own} {QUICK}").rollouts
    assert sorted({row["prompt"]: len(row["media"]) for row in rows}.values()) == [1, 1, 2]


@follows("configuration.md")
def test_files_overrides_and_python(guide, capsys):
    command, python = guide.follow(QUICK)
    assert command.column("train/learning_rate") == [5e-6] * 2
    printed = capsys.readouterr().out
    assert f"model_name: {SMOL}" in printed and f"\n{python.steps[-1]['train/reward']}\n" in printed
    assert Path("my-model/model.safetensors").exists()

    shutil.copy("my.yaml", "base.yaml")
    Path("cluster.yaml").write_text("cluster: {workers_per_node: 1}")
    Path("judge.py").write_text("def score(api_key):\n    return len(api_key)\n")
    run = guide.run("nemo-rl grpo --config files.yaml")
    assert run.folder.name == "lr-5e-06" and run.column("train/reward") == [len("a key of some length")] * 2
    assert "api_key: ${oc.env:JUDGE_KEY}" in (run.folder / "config.yaml").read_text()


@follows("importing.md")
def test_importing(guide, guesser, capsys):
    launch = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=train.jsonl "
    launch += "data.train_batch_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.rollout.n=3 "
    launch += "actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct "
    launch += "actor_rollout_ref.rollout.tensor_model_parallel_size=1 "
    Path("run_qwen2-7b.sh").write_text(launch)
    Path("run.sh").write_text(launch + "trainer.experiment_name=on-${NNODES:-1}-nodes")
    Path("run_sft.sh").write_text(launch + "trainer.n_gpus_per_node=$1 trainer.default_local_dir=$2")
    link("Qwen/Qwen2-7B-Instruct", guesser)
    truths = [{"data_source": "openai/gsm8k", "reward_model": {"ground_truth": str(row["answer"])}} for row in PROBLEMS]
    write_rows(Path("train.jsonl"), [{"prompt": f"{n}?"} | truth for n, truth in enumerate(truths)])
    (run,) = guide.follow()
    assert len(run.rollouts) == 2 * 4 * 3
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("on-2-nodes", "first", "save_dir: checkpoints"))


@follows("checkpoints.md")
def test_resuming_remote_storage_and_exporting(guide, tmp_path):
    bucket = f"memory://{tmp_path.name}"
    _, resumed, _ = guide.follow(swaps={"s3://bucket": bucket})
    assert resumed.column("step") == [1, 2, 3, 4]
    assert fsspec.filesystem("memory").exists(f"{bucket}/remote/step_2/checkpoint.json")
    assert load_plain("my-model").lm_head.weight.equal(load_plain(resumed.folder / "model").lm_head.weight)


@follows("recovery.md")
def test_a_run_in_parts(guide):
    with pytest.raises(nemo_rl.Preempted):
        guide.follow(QUICK, "checkpoint.time_limit_minutes=1e-9")
    (run,) = guide.follow(QUICK, "checkpoint.time_limit_minutes=60")
    assert run.done_before == 1


@follows("planning.md")
def test_planning(guide, capsys):
    guide.follow()
    assert re.search(r"(?i)it fits", capsys.readouterr().out)


@follows("tracking.md#the-report")
def test_the_report(guide):
    write_rows(Path("rows.jsonl"), demonstrations(4))
    run = guide.run(f"nemo-rl sft name=my-run policy.model_name={SMOL} data.dataset_name=rows.jsonl")
    for name in "ab":
        shutil.copytree(run.folder, f"results/{name}")
    guide.follow()
    assert Path("both.html").stat().st_size > (run.folder / "report.html").stat().st_size


@follows("publishing.md")
def test_publishing(guide, tmp_path):
    guide.run(f"nemo-rl sft name=my-run policy.model_name={SMOL} data.dataset_name=chats.jsonl policy.lora.rank=2")
    with logged_in_hub(tmp_path) as hub:
        guide.follow(swaps={"my-name/": "me/"})
    assert (hub.repositories.keys(), hub.private) == ({"me/my-model", "me/my-adapter"}, {"me/my-model"})
    assert Path("my-adapter/README.md").read_text() == (hub.repositories["me/my-adapter"] / "README.md").read_text()


@pytest.mark.slow
@follows("clusters.md")
def test_two_workers(guide):
    (run,) = guide.follow()
    assert learns(run) and "2 x cpu" in run.log


@pytest.mark.slow
@pytest.mark.vllm
@follows("engines.md")
def test_vllm(guide, monkeypatch):
    for name, value in vllm_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    small = "policy.max_seq_len=128", "grpo.num_prompts_per_step=2"
    (run,) = guide.follow(f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}", *small)
    assert "vllm" in run.log.replace(str(run.folder), "") and max(run.column("train/logprob_error")) < 1e-4


@pytest.mark.slow
@follows("parallelism.md")
def test_two_stages(guide):
    (run,) = guide.follow()
    assert learns(run) and "2 x cpu" in run.log


@pytest.mark.slow
@pytest.mark.megatron
@follows("parallelism.md#megatron")
def test_megatron(guide):
    (run,) = guide.follow()
    assert learns(run) and "2 x cpu (megatron, " in run.log


@follows("parallelism.md#changing-a-models-config")
def test_a_longer_context(guide):
    guide.follow()
    run = guide.run("nemo-rl sft --config changing-a-models-config.yaml generation.max_new_tokens=null")
    config = transformers.AutoConfig.from_pretrained(nemo_rl.export(run.folder, "longer"))
    assert (config.max_position_embeddings, config.rope_parameters["rope_type"]) == (131072, "yarn")
