"""The process that sends a run's steps to one tracker, so that a slow or failing tracker cannot hold up training.

It reads the steps from `metrics.jsonl`, and sends each of them once. The driver writes the config to its standard
input, and later how the run ended.
"""

import json
import math
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from hashlib import sha256
from io import FileIO
from itertools import islice
from pathlib import Path
from threading import Thread
from typing import Any, cast

from filelock import FileLock

from nemo_rl.config.credentials import without_credentials
from nemo_rl.config.masking import adopt_masks, mask, masked_output
from nemo_rl.tracking.run_folder import RunFolder, replace_text
from nemo_rl.tracking.text import abridged
from nemo_rl.tracking.trackers.clients import CLIENTS, FAILURE, Ending, SampleTable, TrackerStart

_POLL_SECONDS = 0.5
_MAX_TEXT_CHARS = 20_000
_COLUMNS = ["prompt", "response", "answer", "reward", "advantage"]
_LABEL_OPTIONS = ("name", "group", "tags", "notes", "config")  # any other option says where the run goes
_DESTINATION_VARIABLES = (
    "WANDB_MODE",
    "WANDB_BASE_URL",
    "WANDB_ENTITY",
    "MLFLOW_TRACKING_URI",
    "SWANLAB_MODE",
    "SWANLAB_API_HOST",
    "SWANLAB_WORKSPACE",
    "TRACKIO_DIR",
    "TRACKIO_SERVER_URL",
    "TRACKIO_SPACE_ID",
)


def send(home: Path) -> None:
    """Send the run's steps until the run ends. `home` is the tracker's folder in the run folder, named after it."""
    tracker = home.name
    folder = RunFolder(home.parent)
    driver = FileIO(0)  # unbuffered, because Python cannot exit while a thread waits on a buffer
    settings = json.loads(driver.readline())
    logger = settings["logger"]
    options = logger[tracker]
    adopt_masks(settings["masks"])
    ended = Future[Ending]()
    Thread(target=_wait_for_ending, args=[driver, ended, logger["tracker_timeout"]], daemon=True).start()

    destination = _destination(tracker, options)
    sent_file = home / "sent.json"  # where the run went, its id there, and the last step that was sent
    with FileLock(home / ".lock"):  # a killed run's sender may still be at work
        sent = json.loads(sent_file.read_bytes()) if sent_file.exists() else {}
        if sent.get("destination") != destination:
            sent = {"destination": destination, "id": None, "step": -1}
        name = options.get("name") or folder.path.name
        client = CLIENTS[tracker](TrackerStart(home, name, sent["id"], options, settings["config"]))
        sent["id"] = client.id
        if client.last_step is not None:
            sent["step"] = client.last_step
        replace_text(sent_file, json.dumps(sent))

        for row in _follow(folder.metrics, ended):
            step = row.pop("step")
            if step <= sent["step"]:  # no tracker lets a step be taken back
                continue
            scalars = {key: value for key, value in row.items() if value is not None}
            client.log(step, scalars, _tables(folder, step, logger, ended))
            sent["step"] = step
            replace_text(sent_file, json.dumps(sent))
        client.close(ended.result())


def _destination(tracker: str, options: dict[str, Any]) -> str:
    """Return a hash of where the run goes. A password in the address is no part of that."""
    place = {key: value for key, value in options.items() if key not in _LABEL_OPTIONS}
    place |= {name: os.environ.get(name) for name in _DESTINATION_VARIABLES if name.startswith(tracker.upper())}
    uri = options.get("tracking_uri") or place.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if tracker == "mlflow" and re.match(r"sqlite:///[^/]", uri):  # a relative path
        place["folder"] = str(Path.cwd())
    place = {key: without_credentials(value) if isinstance(value, str) else value for key, value in place.items()}
    return sha256(json.dumps(place, sort_keys=True).encode()).hexdigest()


def _wait_for_ending(driver: FileIO, ended: Future[Ending], timeout: float) -> None:
    """Wait for the driver to say how the run ended. If it closes the pipe without a word, the run failed."""
    ended.set_result(cast(Ending, driver.readall().decode() or "failed"))
    signal.alarm(math.ceil(timeout) + 1)  # in case the driver is no longer there to end us


def _follow(path: Path, ended: Future[Ending]) -> Iterator[dict[str, Any]]:
    """Yield the file's rows as they are written, and from the start again when a restart has replaced the file."""
    file = path.open("rb")
    while True:
        is_last = ended.done()
        if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
            file.close()
            file = path.open("rb")
        while (line := file.readline()).endswith(b"\n"):
            yield json.loads(line)
        file.seek(-len(line), os.SEEK_CUR)  # an unfinished line is read again next time
        if is_last:
            file.close()
            return
        time.sleep(_POLL_SECONDS)


def _tables(folder: RunFolder, step: int, logger: dict[str, Any], ended: Future[Ending]) -> dict[str, SampleTable]:
    """Return the step's sample responses: those of any validation, and of training every `sample_period` steps."""
    kinds = ["validation"]
    if step == 1 or step % logger["sample_period"] == 0:
        kinds.append("rollouts")
    tables = {}
    for kind in kinds:
        while folder.rows_are_coming(kind, step) and not ended.done():
            time.sleep(_POLL_SECONDS)
        rows = list(islice(folder.read_rows(kind, step), logger["num_samples"]))
        if rows:
            columns = [name for name in _COLUMNS if name in rows[0]]
            tables[f"samples/{kind}"] = SampleTable(
                columns, [[_cell(name, row[name]) for name in columns] for row in rows]
            )
    return tables


def _cell(column: str, value: Any) -> Any:
    """Return a value as a table's cell. Trackers need valid UTF-8 and one type in a column, but answers vary."""
    if column in ("reward", "advantage"):
        return value
    return abridged("" if value is None else str(value), _MAX_TEXT_CHARS).encode(errors="replace").decode()


def main(home: Path) -> None:
    """Run the sender. If it fails, leave the cause in a file for the driver to show."""
    try:
        with masked_output():
            send(home)
    except Exception as error:
        cause = " ".join(_without_secrets(str(error)).split())
        replace_text(home / FAILURE, f"{type(error).__name__}: {cause}")
        sys.exit(_without_secrets(traceback.format_exc()))


def _without_secrets(text: str) -> str:
    """Mask the config's secrets, and any password in an address from a client's environment variables."""
    return without_credentials(re.sub(r"://[^/ ]*@", "://", mask(text)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
