"""What users do to their runs and folders, after which every run still exports, resumes and reports its own result."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from nemo_rl import Preempted, RunError, UserError, evaluate, export, load_config, train
from nemo_rl.cli import main
from tests.released import write as released
from tests.support.models import save_tiny_model
from tests.support.runs import assert_same_run, demonstrations, pairs, untimed, write_rows

SIZES = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
CHAIN = {
    "sft": ("sft", "policy.model_name=base", "data.dataset_name=rows.jsonl"),
    "dpo": ("dpo", "policy.model_name=results/sft", "data.dataset_name=pairs.jsonl", "policy.lora.rank=2"),
    "third": ("sft", "policy.model_name=results/dpo", "data.dataset_name=rows.jsonl", "policy.lora.rank=2"),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder has a model and rows, as a user's project does."""
    folder = tmp_path / "project"
    save_tiny_model(folder / "base", **SIZES)
    write_rows(folder / "rows.jsonl", demonstrations(8))
    write_rows(folder / "pairs.jsonl", pairs(8))
    write_rows(folder / "val.jsonl", demonstrations(3, start=20))
    monkeypatch.chdir(folder)
    return folder


def run(name, steps, *overrides):
    algorithm, *own = CHAIN[name]
    options = [f"{algorithm}.{key}" for key in (f"max_num_steps={steps}", "global_batch_size=2", "learning_rate=1e-2")]
    common = [f"name={name}", "policy.precision=fp32", "cluster.gpus_per_node=0", "logger.report=false"]
    return train(load_config(algorithm, None, [*common, *own, *options, "checkpoint.save_freq=1", *overrides]))


def exported(name):
    with tempfile.TemporaryDirectory() as folder:
        return {
            key: own.clone() for key, own in load_file(export(f"results/{name}", folder) / "model.safetensors").items()
        }


def saved_steps(name):
    return sorted(
        int(path.parent.name[5:]) for path in Path("results", name).glob("checkpoints/step_*/checkpoint.json")
    )


def move_the_project():
    os.chdir(Path.cwd().rename(f"{Path.cwd()}_"))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("can_link", [True, False])
def test_an_adapter_s_run_outlives_its_base_s_pruning_and_the_project_s_move(project, monkeypatch, can_link):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    run("sft", 2)
    unbroken = run("dpo", 4, "name=unbroken")
    run("dpo", 2)
    before = exported("dpo")
    weights = list(Path("results/dpo/checkpoints/base_models").rglob("*.safetensors"))
    assert weights and all((path.stat().st_nlink > 1) == can_link for path in weights)
    assert not any("optimizer" in str(path) for path in weights)

    run("sft", 6)
    assert saved_steps("sft") == [5, 6]
    move_the_project()
    assert_equal(exported("dpo"), before)
    assert untimed(run("dpo", 3).metrics) == untimed(unbroken.metrics[:3])
    shutil.rmtree("results/sft")
    shutil.rmtree("base")
    run("dpo", 4)
    assert_equal(exported("dpo"), exported("unbroken"))


def test_a_model_that_has_been_replaced_is_shown_and_the_run_keeps_its_own(project):
    run("sft", 1, "policy.lora.rank=2")
    run("dpo", 1)
    before = exported("sft"), exported("dpo")
    save_tiny_model("base", seed=1, **SIZES)
    with pytest.raises(UserError, match="the initial model"):
        run("sft", 1, "policy.lora.rank=2")
    assert_equal(exported("sft"), before[0])
    run("sft", 1, "checkpoint.resume=never")
    with pytest.raises(UserError, match="the initial model"):
        run("dpo", 1)
    with pytest.raises(UserError, match="there is no folder"):
        run("dpo", 1, "policy.model_name=./results/misspelt")
    assert_equal(exported("dpo"), before[1])


def test_a_run_that_goes_on_from_another_s_checkpoint_has_its_own_copy(project):
    run("sft", 1, "policy.lora.rank=2")
    shutil.rmtree("base")
    run("sft", 2, "policy.lora.rank=2", "name=branch", "checkpoint.load_path=results/sft")
    before = exported("branch")
    shutil.rmtree("results/sft")
    assert_equal(exported("branch"), before)


@pytest.mark.parametrize("storage", ["memory", "file"])
def test_remote_storage_is_all_that_a_chain_of_adapters_needs(project, tmp_path, monkeypatch, storage):
    def lose_the_machine():
        for folder in ("base", "results", "cache"):
            shutil.rmtree(folder, ignore_errors=True)

    def exported_from(url):
        return load_file(export(url, tempfile.mkdtemp(dir=tmp_path)) / "model.safetensors")

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(project / "cache"))
    url = f"{storage}://{tmp_path}/far"
    run("sft", 1, "policy.lora.rank=2")
    run("dpo", 2, "name=unbroken")
    run("dpo", 1, f"checkpoint.save_dir={url}")
    first, second = exported("dpo"), exported("unbroken")
    lose_the_machine()
    assert_equal(exported_from(url), first)
    lose_the_machine()
    run("dpo", 2, f"checkpoint.save_dir={url}")
    shutil.rmtree("cache")
    assert_equal(exported("dpo"), second)
    lose_the_machine()
    run("third", 1, f"policy.model_name={url}")


def test_a_checkpoint_taken_out_of_its_run_finds_a_base_that_the_environment_names(project, monkeypatch):
    monkeypatch.setenv("FIRST_MODEL", str(project / "base"))
    result = run("sft", 1, "policy.lora.rank=2", "policy.model_name=${oc.env:FIRST_MODEL}")
    shutil.copytree(result.checkpoint, "alone/far/from/its/run")
    assert_equal(load_file(export("alone/far/from/its/run", "out") / "model.safetensors"), exported("sft"))


def test_an_adapter_names_the_user_s_own_base_for_as_long_as_that_is_there(project):
    def base_of_adapter(out):
        options = export("results/sft", out, adapter=True) / "adapter_config.json"
        return Path(json.loads(options.read_text())["base_model_name_or_path"])

    run("sft", 1, "policy.lora.rank=2")
    move_the_project()
    assert base_of_adapter("moved") == Path("base").resolve()
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert base_of_adapter("changed").parent == Path("results/sft/checkpoints/base_models").resolve()


@pytest.mark.parametrize("change", ["template", "one small tensor"])
def test_a_small_change_to_the_base_is_another_experiment(project, change):
    save_tiny_model("large", hidden_size=64, intermediate_size=4096, num_hidden_layers=1, head_dim=16)
    run("sft", 1, "policy.model_name=large")
    if change == "template":
        template = Path("large/chat_template.jinja")
        template.write_text("Be brief." + template.read_text())
    else:
        weights = {name: own.clone() for name, own in load_file("large/model.safetensors").items()}
        weights["model.norm.weight"] *= 3
        Path("large/model.safetensors").unlink()
        save_file(weights, "large/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"the files of policy\.model_name"):
        run("sft", 1, "policy.model_name=large")


@pytest.mark.parametrize("command", ["plan", "data", "download"])
def test_a_run_can_be_looked_at_after_its_base_has_gone(project, command):
    options = ["policy.model_name=./base", "data.dataset_name=rows.jsonl", "cluster.gpus_per_node=0"]
    run("sft", 1, *options)
    shutil.rmtree("base")
    assert main([command, "sft", *options, "name=sft"]) == 0
    assert main([command, "sft", *options, "name=branch", "checkpoint.load_path=results/sft"]) == 0
    assert not Path("results/branch").exists()


def test_a_run_outlives_pickled_weights_that_are_saved_over(project):
    weights = {name: own.clone() for name, own in load_file("base/model.safetensors").items()}
    Path("base/model.safetensors").unlink()
    torch.save(weights, "base/pytorch_model.bin")
    run("sft", 1, "policy.lora.rank=2")
    before = exported("sft")
    torch.save({name: own + 1 for name, own in weights.items()}, "base/pytorch_model.bin")
    assert_equal(exported("sft"), before)


def test_a_fault_in_the_base_is_reported_of_the_user_s_folder(project):
    Path("base/model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no weights.* is the run's copy of \S+/project/base\.\)$"):
        run("sft", 1)


def test_a_released_chain_opens_after_a_move_and_is_protected_from_its_next_save(tmp_path, monkeypatch):
    with tarfile.open(Path(released.__file__).parent / "local" / "format_2.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def go_on(name, steps):
        options = [*released.COMMON, *released.CHAIN[name], f"name={name}", f"sft.max_num_steps={steps}"]
        return train(load_config("sft", None, [*options, "checkpoint.save_freq=1"]))

    before = exported("second")
    go_on("first", 3)  # its step 2 is still there, and is no longer what `results/first` stands for
    expected = json.loads(Path("expected.json").read_text())["second"]
    assert go_on("second", 3).metrics[-1]["train/loss"] == pytest.approx(expected, rel=1e-5)
    shutil.rmtree("results/first")
    shutil.rmtree("base")
    assert_equal(exported("second/checkpoints/step_2"), before)
    assert len(go_on("second", 4).metrics) == 4


def test_pruning_spares_the_best_the_user_s_files_and_what_other_settings_kept(project):
    best = ["data.val_dataset_name=val.jsonl", "sft.val_period=1", "checkpoint.best_mode=max"]
    step = int(run("sft", 3, *best, "checkpoint.save_best=true").best.name[5:])
    checkpoints = Path("results/sft/checkpoints")
    for name in ("step_3/notes/mine.txt", ".partial_notes/mine.txt"):
        (checkpoints / name).parent.mkdir()
        (checkpoints / name).write_text("mine")
    run("sft", 5)
    run("sft", 7)
    assert saved_steps("sft") == [step, 6, 7] and (checkpoints / "best").resolve().name == f"step_{step}"
    assert [path.name for path in (checkpoints / "step_3").rglob("*")] == ["notes", "mine.txt"]
    assert (checkpoints / ".partial_notes/mine.txt").exists()

    run("sft", 9, "checkpoint.save_best=true", "checkpoint.best_metric=train/tokens", "checkpoint.best_mode=min")
    assert step in saved_steps("sft")
    run("sft", 12, "checkpoint.keep_last=null")
    kept = saved_steps("sft")
    run("sft", 14)
    run("sft", 16)
    assert saved_steps("sft") == [*kept, 15, 16] and {10, 11, 12} <= set(kept)


FAILING = """
import os, pathlib
from nemo_rl import Environment, Transition

def fail_if_due():
    metrics = pathlib.Path(os.environ["RUN"], "metrics.jsonl")
    if os.environ.get("FAIL") and metrics.exists() and '"step": 2' in metrics.read_text():
        raise ValueError("broken")

def reward(response):
    fail_if_due()
    return len(set(response))

class Fragile(Environment):
    async def step(self, message):
        fail_if_due()
        return Transition(len(set(message["content"])), True)

class Sampler:
    def __iter__(self):
        for row in range(1000):
            if row > 6 and not pathlib.Path(os.environ["RUN"], "checkpoints", "step_2").exists():
                fail_if_due()
            yield row % 7

def loss(logprobs, advantages):
    fail_if_due()
    return -logprobs * advantages
"""


@pytest.mark.parametrize(
    "key", ["grpo.env.reward=@:reward", "grpo.env.name=@:Fragile", "data.sampler=@:Sampler", "grpo.loss.name=@:loss"]
)
def test_an_error_in_the_user_s_code_saves_the_step_before(toy, tmp_path, monkeypatch, key):
    (tmp_path / "failing.py").write_text(FAILING)
    options = [key.replace("@", f"{tmp_path}/failing.py"), "grpo.max_num_steps=4", "data.val_dataset_name=null"]
    monkeypatch.setenv("RUN", str(tmp_path / "run"))
    monkeypatch.setenv("FAIL", "yes")
    with pytest.raises((UserError, RunError), match="broken"):
        train(toy(*options))
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step_*")] == ["step_2"]
    monkeypatch.delenv("FAIL")
    assert_same_run(train(toy(*options)), train(toy(*options, f"logger.log_dir={tmp_path}/unbroken")))


def test_an_error_in_the_last_validation_saves_and_the_same_command_validates(toy, tmp_path, monkeypatch):
    (tmp_path / "picky.py").write_text(
        "import os\ndef reward(response, prompt):\n"
        "    return 1 / (prompt != os.environ.get('BAD_ROW')) * len(set(response))"
    )
    options = [f"grpo.env.reward={tmp_path}/picky.py:reward", "grpo.val_at_start=false"]
    monkeypatch.setenv("BAD_ROW", "say 3")
    with pytest.raises((UserError, RunError), match="ZeroDivisionError"):
        train(toy(*options))
    monkeypatch.delenv("BAD_ROW")
    assert_same_run(train(toy(*options)), train(toy(*options, f"logger.log_dir={tmp_path}/unbroken")))


def test_a_hang_up_saves(project):
    Path("hanging_up.py").write_text(
        "import os, signal\nclass Sampler:\n    def __iter__(self):\n        for row in range(99):\n"
        "            if row == 5:\n                os.kill(os.getpid(), signal.SIGHUP)\n            yield row % 8"
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored, and stays so
    try:
        with pytest.raises(Preempted):
            run("sft", 9, "data.sampler=hanging_up.py:Sampler", "checkpoint.save_freq=null")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps("sft") == [3]


def test_a_finished_run_is_never_handed_back_for_another_experiment(project):
    derived = ["sft.global_batch_size=null", "sft.micro_batch_size=1", "sft.gradient_accumulation_steps=2"]
    first = run("sft", 3, *derived, "data.val_dataset_name=val.jsonl")
    with pytest.raises(UserError, match="the samples in an update: 2 -> 4"):
        run("sft", 3, *derived, "sft.gradient_accumulation_steps=4")
    with pytest.raises(UserError, match="the samples in an update: 2 -> 32"):
        run("sft", 3, "sft.global_batch_size=null")
    with pytest.raises(UserError, match="the steps: 3 -> 2"):
        run("sft", 2)
    assert run("sft", 3, "data.val_dataset_name=val.jsonl").metrics == first.metrics  # the same size, set otherwise

    write_rows(Path("val.jsonl"), demonstrations(4, start=30))
    again, fresh = (run("sft", 3, "data.val_dataset_name=val.jsonl", f"name={name}") for name in ("sft", "fresh"))
    assert untimed(again.metrics)[-1] == pytest.approx(untimed(fresh.metrics)[-1], rel=1e-5)
    assert [row["step"] for row in again.metrics] == [1, 2, 3] and again.metrics[-1]["val/count"] == 4
    assert again.metrics[-1]["val/loss"] != first.metrics[-1]["val/loss"]
    assert not any("val/loss" in row for row in again.metrics[:-1])  # those were on the other rows


def test_a_change_to_a_file_that_the_reward_imports_is_noticed(toy, tmp_path):
    (tmp_path / "my_parts").mkdir()
    (tmp_path / "my_parts/scale.py").write_text("SCALE = 1")
    (tmp_path / "lengths.py").write_text("from my_parts.scale import SCALE")
    (tmp_path / "mine.py").write_text("import lengths\ndef reward(response): return lengths.SCALE * len(response)")
    config = toy(f"grpo.env.reward={tmp_path}/mine.py:reward", "grpo.max_num_steps=1")
    train(config)
    (tmp_path / "my_parts/scale.py").write_text("SCALE = -1")
    with pytest.raises(UserError, match=r"the hash of what grpo\.env\.reward imports"):
        train(config)


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "model/mine.bin", "checkpoints/step_1/mine.bin"])
def test_a_folder_of_the_user_s_is_refused_and_left_as_it_is(project, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text('{"mine": true}')
    before = sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=f"logger.log_dir: .* is no run's folder.*{name.partition('/')[0]}"):
        run("sft", 1, "logger.log_dir=.")
    with pytest.raises(UserError, match="is no run's folder"):
        evaluate(
            load_config("eval", None, ["policy.model_name=base", "eval.dataset_name=val.jsonl", "logger.log_dir=."])
        )
    assert sorted(Path().rglob("*")) == before and Path(name).read_text() == '{"mine": true}'


def killed_at(operation, *arguments):
    """Run in a child that is killed just before its so-manieth change to a file's name."""

    def child():
        left = [operation]

        def count(event, _):
            if event in ("os.rename", "os.link", "os.remove", "os.symlink", "os.rmdir"):
                left[0] -= 1
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        run(*arguments)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_whatever_is_done_to_a_chain_of_runs_each_still_exports_the_same_weights(project, seed):
    rng = random.Random(seed)
    for name in CHAIN:
        run(name, 1)
    weights = {name: exported(name) for name in CHAIN}
    actions = ["train on", "other saving", "afresh", "move", "export", "kill", "kill afresh"] * 2
    rng.shuffle(actions)
    for number, action in enumerate(actions):
        name = rng.choice(list(CHAIN))
        steps = saved_steps(name)[-1] + rng.randint(1, 3)
        saving = [
            f"checkpoint.keep_last={rng.choice([1, 3, 'null'])}",
            f"checkpoint.save_optimizer={rng.random() < 0.5}",
        ]
        saving += [f"checkpoint.save_in_background={rng.random() < 0.5}"]
        has_trained = action not in ("move", "export")
        try:
            if action == "move":
                move_the_project()
            elif action == "export":
                export(f"results/{name}", f"out_{number}", adapter=name != "sft")
            elif action == "train on":
                run(name, steps)
            elif action == "other saving":
                run(name, steps, *saving)
            elif action == "afresh":
                run(name, 2, "checkpoint.resume=never", f"seed={number}")
                run(name, 2, "checkpoint.resume=never")
            elif action == "kill afresh":
                killed_at(rng.randint(1, 12), name, 2, "checkpoint.resume=never")
            else:
                run(name, steps - 1)  # so that a refusal comes here, and not in the child
                killed_at(rng.randint(1, 40), name, steps + 2)
        except UserError as error:  # its base's run has started afresh since
            assert "the initial model" in str(error), action
            has_trained = False
        if action == "kill afresh" and not saved_steps(name):  # the earlier run is whole, where the notice said
            attic = max(Path("results", name).glob("checkpoints/replaced_*"), key=os.path.getmtime)
            assert_equal(exported(f"{name}/checkpoints/{attic.name}"), weights[name])
            run(name, 1)
        if has_trained:
            weights[name] = exported(name)
        for each in CHAIN:
            assert_equal(exported(each), weights[each])


def test_a_full_temporary_folder_is_named(project, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    with pytest.raises(UserError, match=r"temporary folder .*: No space left on device.*TMPDIR"):
        run("sft", 1, "data.cache_dir=empty_cache")


def test_a_validation_row_that_is_trained_on_does_not_count(project):
    write_rows(Path("val.jsonl"), demonstrations(5, start=6))
    assert run("sft", 1, "data.val_dataset_name=val.jsonl").metrics[-1]["val/count"] == 3
