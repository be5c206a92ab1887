"""The process that hands a run's steps to one tracker, each once, until its standard input ends."""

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
from nemo_rl.tracking.trackers.clients import CLIENTS, FAILURE, Ending, Opening, Table

_POLL_SECONDS = 0.5
_LONGEST_TEXT = 20_000
_COLUMNS = ["prompt", "response", "answer", "reward", "advantage"]
_LABELS = ("name", "group", "tags", "notes", "config")  # any other option says where the run goes
_VARIABLES = (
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
    """`home` is the tracker's folder in the run folder."""
    folder, ended, record = RunFolder(home.parent), Future[Ending](), home / "sent.json"
    driver = FileIO(0)  # unbuffered, because Python cannot exit while a thread waits on a buffer
    orders = json.loads(driver.readline())
    config, logger = orders["config"], orders["logger"]
    adopt_masks(orders["masks"])
    Thread(target=_await_the_end, args=[driver, ended, logger["tracker_timeout"]], daemon=True).start()
    destination = _destination(home.name, logger[home.name])
    with FileLock(home / ".lock"):  # a killed run's sender may still be at work
        sent = json.loads(record.read_bytes()) if record.exists() else {}
        if sent.get("destination") != destination:
            sent = {"destination": destination, "id": None, "step": -1}
        name = logger[home.name].get("name") or folder.path.name
        client = CLIENTS[home.name](Opening(home, name, sent["id"], logger[home.name], config))
        sent |= {"id": client.id} | ({} if client.last_step is None else {"step": client.last_step})
        replace_text(record, json.dumps(sent))
        for row in _follow(folder.metrics, ended):
            if (step := row.pop("step")) > sent["step"]:  # no tracker lets a step be taken back
                scalars = {key: value for key, value in row.items() if value is not None}
                client.log(step, scalars, _tables(folder, step, logger))
                replace_text(record, json.dumps(sent := sent | {"step": step}))
        client.close(ended.result())


def _destination(tracker: str, options: dict[str, Any]) -> str:
    """Return a hash of where the run goes. A password in the address is no part of that."""
    place = {key: value for key, value in options.items() if key not in _LABELS}
    place |= {name: os.environ.get(name) for name in _VARIABLES if name.startswith(tracker.upper())}
    uri = options.get("tracking_uri") or place.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if tracker == "mlflow" and re.match(r"sqlite:///[^/]", uri):
        place["folder"] = str(Path.cwd())
    place = {key: without_credentials(value) if isinstance(value, str) else value for key, value in place.items()}
    return sha256(json.dumps(place, sort_keys=True).encode()).hexdigest()


def _await_the_end(driver: FileIO, ended: Future[Ending], timeout: float) -> None:
    ended.set_result(cast(Ending, driver.readall().decode() or "failed"))
    signal.alarm(math.ceil(timeout) + 1)  # in case the driver is no longer there to end us


def _follow(path: Path, ended: Future[Ending]) -> Iterator[dict[str, Any]]:
    """The file's rows as they come, and from the start again when a restart has replaced it."""
    file = path.open("rb")
    while True:
        is_last = ended.done()
        if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
            file.close()
            file = path.open("rb")
        while (line := file.readline()).endswith(b"\n"):
            yield json.loads(line)
        file.seek(-len(line), 1)
        if is_last:
            return file.close()
        time.sleep(_POLL_SECONDS)


def _tables(folder: RunFolder, step: int, logger: dict[str, Any]) -> dict[str, Table]:
    tables = {}
    for kind in ["validation", *["rollouts"] * (step == 1 or step % logger["sample_period"] == 0)]:
        if rows := list(islice(folder.read_rows(kind, step), logger["num_samples"])):
            columns = [name for name in _COLUMNS if name in rows[0]]
            tables[f"samples/{kind}"] = Table(columns, [[_cell(name, row[name]) for name in columns] for row in rows])
    return tables


def _cell(column: str, value: Any) -> Any:
    """A tracker wants one type in a column and valid UTF-8, and an answer can be anything."""
    if column in ("reward", "advantage"):
        return value
    return abridged("" if value is None else str(value), _LONGEST_TEXT).encode(errors="replace").decode()


def main(home: Path) -> None:
    try:
        with masked_output():
            send(home)
    except Exception as error:
        cause = " ".join(_without_secrets(str(error)).split())
        replace_text(home / FAILURE, f"{type(error).__name__}: {cause}")
        sys.exit(_without_secrets(traceback.format_exc()))


def _without_secrets(text: str) -> str:
    """An address in a client's own variables, which no config has seen, can hold a password too."""
    return without_credentials(re.sub(r"://[^/ ]*@", "://", mask(text)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
