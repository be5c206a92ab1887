import json

import pytest

from nemo_rl import RunError, UserError
from nemo_rl.checkpoint.store import CheckpointStore


def save(store, step):
    with store.staging(step) as folder:
        (folder / "weights").write_bytes(b"1234")
        store.commit(folder, step, {"note": step}, {})


def flip(path, at=2):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["weights", "checkpoint.json"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{"), flip])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path, caplog, name, damage):
    store = CheckpointStore(tmp_path)
    save(store, 9)
    save(store, 10)
    assert store.newest().step == 10
    damage(tmp_path / "step_10" / name)
    assert store.newest().state == {"note": 9}
    assert "step_10 is not a whole checkpoint" in caplog.text


def test_no_byte_of_the_manifest_can_change_its_meaning(tmp_path):
    store, manifest = CheckpointStore(tmp_path), tmp_path / "step_10/checkpoint.json"
    save(store, 10)
    whole = manifest.read_bytes()
    for at in range(len(whole)):
        manifest.write_bytes(whole)
        flip(manifest, at)
        assert store.newest() is None, whole[: at + 1]


def test_a_save_is_invisible_until_it_is_whole(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 1)
    with store.staging(2) as folder:
        (folder / "weights").write_bytes(b"1234")
        assert [path.name for path in store.steps()] == ["step_1"]


def test_a_failed_save_leaves_nothing_and_foreign_files_are_spared(tmp_path):
    (tmp_path / "step_0").mkdir()
    (tmp_path / "latest").write_text("mine")
    store = CheckpointStore(tmp_path)
    save(store, 1)
    with pytest.raises(RunError, match=r"cannot save step 2.*No space left"), store.staging(2) as folder:
        (folder / "weights").symlink_to("/dev/full")
        (folder / "weights").write_bytes(b"1234")
    assert store.newest().step == 1
    save(store, 2)
    store.keep_only({2})
    store.link("latest", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest", "step_0", "step_2"]
    assert (tmp_path / "latest").read_text() == "mine"


def test_a_newer_format_is_refused(tmp_path):
    save(CheckpointStore(tmp_path), 1)
    (tmp_path / "step_1/checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer release"):
        CheckpointStore(tmp_path).newest()
