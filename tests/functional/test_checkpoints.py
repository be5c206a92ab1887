"""What a run saves, where, and what it takes back."""

import os
import pickle
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load_file

from nemo_rl import Preempted, RunError, UserError, evaluate, export, train
from nemo_rl.checkpoint import files, mirror, tensors
from nemo_rl.checkpoint.archive import Archive
from nemo_rl.checkpoint.mirror import RemoteStore
from nemo_rl.distributed.faults import WorkerFault
from nemo_rl.models.policy.trainer import Trainer
from tests.support.runs import assert_same_run, untimed, weights_of
from tests.support.slurm import wait_until

FOUR = "sft.max_num_steps=4"
# A plugin that notes which process computes the checksum of which file.
WATCH = """
import os
from nemo_rl.checkpoint import files

def watched(path, checksum=getattr(files.checksum, "original", files.checksum)):
    with open("{reads}", "a") as reads:
        reads.write(f"{{os.getpid()}} {{path}}\\n")
    return checksum(path)

watched.original = watched.__defaults__[0]
files.checksum = watched
"""


@pytest.fixture
def unbroken(stage, tmp_path):
    return train(stage("sft", FOUR, "sft.val_period=1", f"logger.log_dir={tmp_path}/unbroken"))


@pytest.fixture
def sft(stage):
    return lambda *overrides: train(stage("sft", "sft.val_period=1", *overrides))


def kept(result):
    names = (path.name for path in result.checkpoint.parent.iterdir())
    return sorted(name for name in names if name not in (".lock", ".timings.json", "base_models"))


def rates(result):
    return [row["train/learning_rate"] * 1e3 for row in result.metrics if row["step"]]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(flip_a_byte, "has changed since it was written"), (lambda path: path.write_bytes(b"12"), "should have")],
)
def test_damage_costs_the_steps_since_the_checkpoint_before(sft, unbroken, capsys, damage, message):
    damage(sft("checkpoint.save_freq=1").checkpoint / "policy/optimizer/rank_0.safetensors")
    assert_same_run(sft(FOUR), unbroken)
    assert f"step_2 is not a whole checkpoint: policy/optimizer/rank_0.safetensors {message}" in capsys.readouterr().out


def test_damaged_weights_are_not_used_as_a_model(sft, stage, tmp_path):
    checkpoint = sft().checkpoint
    flip_a_byte(checkpoint / "policy/weights/rank_0.safetensors")
    with pytest.raises(UserError, match=r"policy\.model_name: .* checksum is wrong"):
        sft(f"policy.model_name={checkpoint}", f"logger.log_dir={tmp_path}/next")
    with pytest.raises(UserError, match=r"policy\.model_name: .* checksum is wrong"):
        evaluate(stage("eval", f"policy.model_name={checkpoint}"))
    with pytest.raises(UserError, match="checksum is wrong"):
        export(checkpoint, tmp_path / "exported")
    with pytest.raises(UserError, match=r"checkpoint\.resume: .* checksum is wrong"):
        sft(FOUR, f"checkpoint.resume={checkpoint}")


def test_a_stage_starts_from_the_checkpoint_before_a_damaged_one(sft, tmp_path, capsys):
    first = sft("checkpoint.save_freq=1")
    flip_a_byte(first.checkpoint / "policy/weights/rank_0.safetensors")
    second = sft(f"policy.model_name={first.log_dir}", f"logger.log_dir={tmp_path}/next")
    assert second.metrics[0]["val/loss"] == first.metrics[1]["val/loss"]
    assert "step_2 is not a whole checkpoint" in capsys.readouterr().out


def test_a_finished_run_does_not_hand_back_a_damaged_checkpoint(sft):
    checkpoint = sft("checkpoint.save_freq=1").checkpoint
    expected = weights_of(checkpoint)
    flip_a_byte(checkpoint / "policy/weights/rank_0.safetensors")
    torch.testing.assert_close(weights_of(sft().checkpoint), expected, rtol=0, atol=0)


def test_a_restart_after_a_fault_passes_over_a_damaged_checkpoint(sft, unbroken, tmp_path, monkeypatch):
    update, newest = Trainer.train, tmp_path / "sft/checkpoints/step_2"

    def failing_once(*arguments):
        if not newest.exists():
            return update(*arguments)
        monkeypatch.setattr(Trainer, "train", update)
        flip_a_byte(newest / "policy/weights/rank_0.safetensors")
        raise WorkerFault("the connection was reset")

    monkeypatch.setattr(Trainer, "train", failing_once)
    assert_same_run(sft(FOUR, "checkpoint={save_freq: 1, resume: never}"), unbroken)


@pytest.mark.slow
def test_the_ranks_read_each_shard_once_between_them_and_the_driver_none(stage, tmp_path, capsys, monkeypatch):
    reads = tmp_path / "reads.txt"
    (plugin := tmp_path / "watch.py").write_text(WATCH.format(reads=reads))
    monkeypatch.setattr(files, "checksum", files.checksum)  # the plugin replaces it in this process too
    options = ["cluster.workers_per_node=2", f"plugins=[{plugin}]", "checkpoint.save_freq=1"]
    first = train(stage("sft", *options))

    def assert_shared_out(pattern, processes):
        lines = [line.split() for line in reads.read_text().splitlines()]
        shards = [(int(pid), path) for pid, path in lines if path.endswith(".safetensors") and ".partial" not in path]
        assert sorted(path for _, path in shards) == sorted(map(str, first.log_dir.glob(pattern)))
        assert len({pid for pid, _ in shards}) == processes
        assert os.getpid() not in {pid for pid, _ in shards}
        reads.unlink()

    train(stage("grpo", *options, f"policy.model_name={first.log_dir}", "grpo.kl_coeff=0.1"))
    assert_shared_out("checkpoints/step_2/policy/weights/*", processes=2)
    flip_a_byte(first.checkpoint / "policy/optimizer/rank_1.safetensors")
    again = train(stage("sft", *options, "sft.max_num_steps=3", "checkpoint.keep_last=null"))
    assert_shared_out("checkpoints/step_[12]/policy/*/*.safetensors", processes=4)  # the ranks start twice
    assert "optimizer/rank_1.safetensors has changed" in capsys.readouterr().out
    assert again.metrics[2]["train/loss"] == first.metrics[2]["train/loss"]


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=False).returncode:
        pytest.skip("mounting a small disk takes root")
    try:
        yield lambda larger: subprocess.run(["mount", "-o", f"remount,size={larger}", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_named_and_the_one_kept_checkpoint_still_loads(sft, unbroken, tmp_path, background):
    size = sum(4096 + path.stat().st_size for path in unbroken.checkpoint.rglob("*"))
    options = [FOUR, f"checkpoint={{save_dir: {tmp_path}/disk, keep_last: 1, save_in_background: {background}}}"]
    with small_disk(tmp_path / "disk", size * 3 // 2) as enlarge:
        with pytest.raises(RunError, match="No space left on device"):
            sft(*options, "checkpoint.save_freq=1")
        assert [path.name for path in (tmp_path / "disk").glob("*[0-9a-f]")] == ["step_1"]
        enlarge(10 * size)
        result = sft(*options)
        assert kept(result) == ["latest", "step_4"]
        assert_same_run(result, unbroken)


def test_a_save_in_the_background_holds_its_own_step_while_training_goes_on(sft, tmp_path, monkeypatch):
    expected = sft("sft.max_num_steps=1", f"logger.log_dir={tmp_path}/one")
    write, update, updates = tensors.save_file, Trainer.train, threading.Semaphore(0)

    def counted(*arguments):
        result = update(*arguments)
        updates.release()
        return result

    def late(contents, path, header):
        if not (tmp_path / "sft/checkpoints/step_1").exists() and path.parent.name == "weights":
            assert updates.acquire(timeout=60) and updates.acquire(timeout=60)
        write(contents, path, header)

    monkeypatch.setattr(Trainer, "train", counted)
    monkeypatch.setattr(tensors, "save_file", late)
    first = sft("checkpoint={save_freq: 1, save_in_background: true}").checkpoint.with_name("step_1")
    torch.testing.assert_close(weights_of(first), weights_of(expected.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "choose"), [("min", min), ("max", max)])
def test_the_best_is_kept_beside_the_newest_across_a_resume(sft, mode, choose):
    options = f"checkpoint={{save_best: true, best_metric: train/grad_norm, best_mode: {mode}, keep_last: 1}}"
    sft(options, "sft.max_num_steps=5")
    result = sft(options, "sft.max_num_steps=6")
    best = f"step_{choose(result.metrics[1:], key=lambda row: row['train/grad_norm'])['step']}"
    assert kept(result) == sorted({"best", "latest", best, "step_6"})
    assert (result.best.name, result.best.with_name("best").resolve().name) == (best, best)
    assert result.best.with_name("latest").resolve().name == "step_6"


def test_the_best_goes_by_the_validation_loss_and_a_wrong_metric_is_named(sft, tmp_path):
    with pytest.raises(UserError, match=r"step 0 has no val/los\. It has .*val/loss"):
        sft("checkpoint={save_best: true, best_metric: val/los}")
    with pytest.raises(UserError, match="there is no validation data"):
        sft("checkpoint.save_best=true", "data.val_dataset_name=null")
    result = sft(FOUR, "sft.learning_rate=0.3", "checkpoint={save_best: true, save_latest: false}")
    assert result.best.name == f"step_{min(result.metrics[1:], key=lambda row: row['val/loss'])['step']}"
    assert "latest" not in kept(result)
    further = sft(f"policy.model_name={result.best.with_name('best')}", f"logger.log_dir={tmp_path}/next")
    assert further.metrics[0]["val/loss"] == pytest.approx(min(row["val/loss"] for row in result.metrics[1:]))


@pytest.mark.parametrize("when", ["save", "load"])
def test_without_the_optimizer_adam_takes_a_first_step_again(sft, when):
    """That moves every weight by the learning rate, whatever its gradient."""
    options = ["sft.weight_decay=0", "sft.adam_eps=1e-30", "checkpoint.keep_last=null"]
    before = sft(*options, f"checkpoint.save_optimizer={when == 'load'}").checkpoint
    assert (before / "policy/optimizer").exists() == (when == "load")
    folders = [before] + [
        sft(*options, f"sft.max_num_steps={steps}", f"checkpoint.load_optimizer={when == 'save'}").checkpoint
        for steps in (3, 4)
    ]
    old, new, newer = (weights_of(folder)["model.norm.weight"] for folder in folders)
    assert (new - old).abs() == pytest.approx(1e-3, rel=1e-3)
    assert (newer - new).abs() != pytest.approx(1e-3, rel=1e-3)  # it was left out only once


@pytest.mark.parametrize("when", ["save", "load"])
def test_without_the_scheduler_the_warm_up_comes_once_more(sft, when):
    sft("sft.warmup_steps=4", f"checkpoint.save_scheduler={when == 'load'}")
    for steps in (3, 5):
        result = sft("sft.warmup_steps=4", f"sft.max_num_steps={steps}", f"checkpoint.load_scheduler={when == 'save'}")
    assert rates(result) == pytest.approx([0.25, 0.5, 0.25, 0.5, 0.75])


def test_load_path_applies_only_while_the_run_has_no_checkpoint(sft, unbroken, tmp_path, capsys):
    start = f"checkpoint.load_path={sft(f'logger.log_dir={tmp_path}/first').log_dir}"
    sft(start, "sft.max_num_steps=3")
    assert untimed(sft(start, FOUR).metrics) == untimed(unbroken.metrics[3:])
    assert "sft/checkpoints/step_3\n" in capsys.readouterr().out.rpartition("Resuming from")[2]


def test_tensors_that_a_checkpoint_lacks_are_refused_unless_loading_is_not_strict(sft, capsys):
    sft("policy.lora={rank: 2, target_modules: [q_proj]}")
    wider = ["policy.lora={rank: 2, target_modules: [q_proj, v_proj]}", "checkpoint.allow_changes=true", FOUR]
    with pytest.raises(UserError, match=r"it lacks .*v_proj"):
        sft(*wider)
    assert len(sft(*wider, "checkpoint.strict=false").metrics) == 5
    assert "4 tensors are not in" in capsys.readouterr().out


def test_periodic_exports_are_of_their_steps_and_a_missed_one_is_made_up(sft):
    options = "checkpoint={export_freq: 2, keep_last: null}"
    shutil.rmtree(sft(options).log_dir / "exports/step_2")
    result = sft(options, "sft.max_num_steps=5")
    exports = sorted((result.log_dir / "exports").glob("step_*"))
    assert [folder.name for folder in exports] == ["step_2", "step_4"]
    for folder in exports:
        expected = weights_of(result.checkpoint.with_name(folder.name))
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)


def test_loading_unpickles_nothing(stage, monkeypatch):
    files = [path for path in train(stage("ppo")).checkpoint.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".yaml", ".jinja", ".safetensors"}
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load"))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("pickle.load"))
    assert len(train(stage("ppo", "ppo.max_num_steps=3")).metrics) == 4


@pytest.fixture
def bucket(tmp_path):
    return f"memory://{tmp_path.name}"


def test_a_run_goes_on_from_remote_storage_on_another_machine(sft, unbroken, bucket, tmp_path, capsys):
    options, storage = f"checkpoint={{save_dir: '{bucket}', save_freq: 1}}", fsspec.filesystem("memory")
    shutil.rmtree(sft(options, "sft.max_num_steps=3").log_dir)
    assert RemoteStore(bucket).written() == [2, 3]
    name = f"{bucket}/step_3/policy/weights/rank_0.safetensors"
    storage.pipe_file(name, storage.cat_file(name)[:-4] + b"junk")
    result = sft(options, FOUR)
    assert f"{bucket}/step_3 is not a whole checkpoint" in capsys.readouterr().out
    assert untimed(result.metrics) == untimed(unbroken.metrics[3:])
    assert RemoteStore(bucket).written() == [3, 4]
    branch = sft(f"checkpoint.load_path={bucket}/step_3", FOUR, f"logger.log_dir={tmp_path}/branch")
    assert untimed(branch.metrics) == untimed(unbroken.metrics[4:])
    back = sft(options, FOUR, f"checkpoint.resume={bucket}/step_3")
    assert (untimed(back.metrics), RemoteStore(bucket).written()) == (untimed(result.metrics), [3, 4])
    sft(options, "checkpoint.resume=never")
    assert RemoteStore(bucket).written() == [1, 2]
    assert len(storage.glob(f"{bucket}/replaced_*/step_4/checkpoint.json")) == 2


def test_remote_storage_that_fails_stops_no_training_and_is_caught_up_with(sft, tmp_path, capsys):
    (tmp_path / "far").mkdir()
    blockers = [tmp_path / "far" / name for name in ("step_1", "step_2")]
    for blocker in blockers:
        blocker.touch()
    options = f"checkpoint={{save_dir: 'file://{tmp_path}/far', save_freq: 1}}"
    with pytest.raises(RunError, match="cannot copy step 2"):
        sft(options)
    assert "cannot copy step 1" in capsys.readouterr().out
    blockers[1].unlink()
    sft(options)
    assert RemoteStore(f"file://{tmp_path}/far").written() == [2]


def test_the_best_reaches_remote_storage_late_and_comes_back_from_it(sft, tmp_path, monkeypatch):
    url, upload = f"file://{tmp_path}/far", RemoteStore.upload
    options = f"checkpoint={{save_dir: '{url}', save_best: true, best_mode: max, keep_last: 1}}"

    def failing_once(*_):
        monkeypatch.setattr(RemoteStore, "upload", upload)
        raise RunError("the store is away")

    monkeypatch.setattr(RemoteStore, "upload", failing_once)
    shutil.rmtree(sft(options).log_dir)
    assert RemoteStore(url).written() == [1, 2]
    assert (sft(options, FOUR).best / "checkpoint.json").read_text() == (
        tmp_path / "far/step_1/checkpoint.json"
    ).read_text()


def test_training_and_saving_go_on_during_an_upload_whose_checkpoint_is_spared(sft, bucket, tmp_path, monkeypatch):
    put, local, uploaded, on_disk = MemoryFileSystem.put_file, tmp_path / "sft/checkpoints", [], set()

    def slow(storage, source, target):
        wait_until(lambda: (local / "step_4").exists() and not (local / "step_3").exists(), lambda: "it waits", 60)
        if "step_1" in source:
            on_disk.update(path.name for path in local.glob("step_*"))
        put(storage, source, target)
        if "base_models" not in source:
            uploaded.append(os.path.relpath(source, local))

    monkeypatch.setattr(MemoryFileSystem, "put_file", slow)
    result = sft(FOUR, f"checkpoint={{save_dir: '{bucket}', save_freq: 1, keep_last: 1}}")
    assert on_disk == {"step_1", "step_4"}
    assert (kept(result), RemoteStore(bucket).written()) == (["latest", "step_4"], [4])
    last_files = {name.partition("/")[0]: name for name in uploaded}
    assert list(last_files.values()) == ["step_1/checkpoint.json", "step_4/checkpoint.json"]


def test_files_go_up_and_come_down_side_by_side(sft, bucket, tmp_path, monkeypatch):
    def in_pairs(transfer):
        weights_and_optimizer = threading.Barrier(2, timeout=60)

        def waiting(storage, source, target):
            if source.endswith("rank_0.safetensors"):
                weights_and_optimizer.wait()
            transfer(storage, source, target)

        return waiting

    for name in ("put_file", "get_file"):
        monkeypatch.setattr(MemoryFileSystem, name, in_pairs(getattr(MemoryFileSystem, name)))
    shutil.rmtree(sft(f"checkpoint.save_dir={bucket}").log_dir)
    for start in ("save_dir", "load_path"):
        result = sft(f"checkpoint.{start}={bucket}", f"logger.log_dir={tmp_path}/{start}")
        assert result.checkpoint.name == "step_2" and [list(row)[:2] for row in result.metrics] == [
            ["step", "val/loss"]
        ]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_schedulers_signal_does_not_cut_the_last_upload_off(sft, bucket, monkeypatch, steps):
    """Whether the run is ending or stopping, it is waiting for that upload."""
    put, wait, signalled = MemoryFileSystem.put_file, Archive.finish_uploads, threading.Event()

    def slow(*arguments):
        assert signalled.wait(60)
        put(*arguments)

    def interrupted(*arguments):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signalled.set()
        wait(*arguments)

    def asked_to_stop(*arguments, update=Trainer.train):
        signal.raise_signal(signal.SIGUSR1)
        return update(*arguments)

    monkeypatch.setattr(MemoryFileSystem, "put_file", slow)
    monkeypatch.setattr(Archive, "finish_uploads", interrupted)
    if steps == 2:
        monkeypatch.setattr(Trainer, "train", asked_to_stop)
    with pytest.raises(Preempted):
        sft(f"checkpoint.save_dir={bucket}", f"sft.max_num_steps={steps}")
    assert RemoteStore(bucket).written() == [1]


def test_a_fault_in_the_last_save_starts_the_data_again_with_the_weights(sft, unbroken, monkeypatch):
    saved = Trainer.saved

    def failing_once(_):
        monkeypatch.setattr(Trainer, "saved", saved)
        raise WorkerFault("the connection was reset")

    monkeypatch.setattr(Trainer, "saved", failing_once)
    assert_same_run(sft(FOUR, "checkpoint.save_in_background=true"), unbroken)


def test_remote_storage_is_refused_while_another_run_lives_and_taken_once_it_has_died(sft, bucket, monkeypatch):
    monkeypatch.setattr(mirror, "BEAT_SECONDS", 0.2)
    with RemoteStore(bucket).exclusive(), pytest.raises(UserError, match="another run is using memory://"):
        sft(f"checkpoint.save_dir={bucket}")
    fsspec.filesystem("memory").pipe_file(f"{bucket}/.lease", b"of a run that was killed")
    assert len(sft(f"checkpoint.save_dir={bucket}").metrics) == 3
