import json

import pytest

from nemo_rl import RunError, UserError
from nemo_rl.checkpoint.store import CheckpointStore


def save(store, step):
    with store.write(step, {"note": step}) as folder:
        (folder / "weights").write_bytes(b"1234")


@pytest.mark.parametrize("name", ["weights", "checkpoint.json"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:2])])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path, caplog, name, damage):
    store = CheckpointStore(tmp_path)
    save(store, 9)
    save(store, 10)
    assert store.newest().step == 10
    damage(tmp_path / "step_10" / name)
    assert store.newest().state == {"note": 9}
    assert "step_10 is not a whole checkpoint" in caplog.text


def test_a_save_is_invisible_until_it_is_whole(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 1)
    with store.write(2, {}) as folder:
        (folder / "weights").write_bytes(b"1234")
        assert [path.name for path in store.steps()] == ["step_1"]


def test_retention_waits_for_the_new_checkpoint_and_spares_foreign_files(tmp_path):
    (tmp_path / "step_0").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    store = CheckpointStore(tmp_path, keep_last=1)
    save(store, 1)
    with pytest.raises(RunError, match=r"cannot save step 2.*No space left"), store.write(2, {}) as folder:
        (folder / "weights").symlink_to("/dev/full")
        (folder / "weights").write_bytes(b"1234")
    assert store.newest().step == 1
    save(CheckpointStore(tmp_path, keep_last=1), 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "step_0", "step_2"]


def test_a_newer_format_is_refused(tmp_path):
    save(CheckpointStore(tmp_path), 1)
    (tmp_path / "step_1/checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer release"):
        CheckpointStore(tmp_path).newest()
