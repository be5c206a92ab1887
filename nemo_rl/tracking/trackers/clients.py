"""The five experiment trackers' own clients, behind one interface."""

import json
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from textwrap import indent
from typing import Any, Literal, NamedTuple, Protocol

import yaml

from nemo_rl.config.schema import flatten
from nemo_rl.metrics import Metrics

Ending = Literal["finished", "stopped", "failed"]

# The file in a tracker's folder that says why it failed. Its output cannot serve, because clients print more at exit.
FAILURE = "failure.txt"
_MLFLOW_TABLES = "mlflow.loggedArtifacts"  # the tag by which MLflow knows a file for a table
_MAX_MLFLOW_TABLES = 100  # a tag holds 8,000 characters


class TrackerStart(NamedTuple):
    """What a client needs to start or resume a run in its tracker.

    Attributes:
        home: The tracker's folder in the run folder.
        name: The run's name.
        id: The id that the client gave this run before, if the run is resumed.
        options: The tracker's section of the config.
        config: The whole config, without its secrets.
    """

    home: Path
    name: str
    id: str | None
    options: dict[str, Any]
    config: dict[str, Any]

    @property
    def unique_name(self) -> str:
        return self.id or f"{self.name}-{uuid.uuid4().hex[:6]}"

    def given(self, *keys: str) -> dict[str, Any]:
        """Return these options as a client's keyword arguments.

        An empty one becomes None, or the client would refuse it, or let it override the environment variables.
        """
        return {key: self.options[key] or None for key in keys}


class SampleTable(NamedTuple):
    """Sample responses, one in each row."""

    columns: list[str]
    rows: list[list[Any]]


class Client(Protocol):
    """A connection to one tracker."""

    id: str  # the run's id in the tracker
    last_step: int | None = None  # the last step that the tracker's server has, if it can tell

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None: ...

    def close(self, ending: Ending) -> None: ...


class Wandb(Client):
    def __init__(self, opening: TrackerStart) -> None:
        import wandb

        self._table = wandb.Table
        self.id = opening.id or uuid.uuid4().hex[:16]
        self._run = wandb.init(
            **opening.given("project", "entity", "group", "tags", "notes", "mode"),
            dir=opening.home.parent,  # to which it adds `wandb`
            id=self.id,
            name=opening.name,
            resume="allow",
            config=opening.options["config"] | opening.config,
            allow_val_change=True,
        )
        self.last_step = None if self._run.offline else self._run.step - 1

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None:
        converted = {key: self._table(columns=table.columns, data=table.rows) for key, table in tables.items()}
        self._run.log(scalars | converted, step=step, commit=True)
        # SIGTERM ends W&B's helper process, and only asking it for something notices that.
        self.last_step = self._run.step - 1

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=1 if ending == "failed" else 0)


class Tensorboard(Client):
    def __init__(self, opening: TrackerStart) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.id = opening.unique_name
        log_dir = opening.options["log_dir"]
        folder = f"{log_dir}/{self.id}" if log_dir else str(opening.home)
        self._writer = EventFileWriter(folder if "://" in folder else str(Path(folder).expanduser()))
        self._config: str | None = yaml.safe_dump(opening.config, sort_keys=False, allow_unicode=True)

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        event = Event(step=step, wall_time=time.time())
        for key, value in scalars.items():
            event.summary.value.add(tag=key, simple_value=value)
        texts = {key: _as_text(table) for key, table in tables.items()} | {"config": self._config}
        for key, text in texts.items():
            if text:  # it is read as Markdown, which leaves an indented block alone
                event.summary.MergeFrom(text_pb(key, indent(text, "    ")))
        self._config = None  # it is written once
        self._writer.add_event(event)
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()


class Mlflow(Client):
    def __init__(self, opening: TrackerStart) -> None:
        import mlflow

        self._mlflow = mlflow
        options = opening.options
        if options["tracking_uri"]:
            mlflow.set_tracking_uri(options["tracking_uri"])
        mlflow.set_experiment(options["project"])
        run = mlflow.start_run(opening.id, run_name=opening.name, tags=options["tags"])
        self.id = run.info.run_id
        self._tables = json.loads(run.data.tags.get(_MLFLOW_TABLES, "[]"))
        if not opening.id:  # MLflow refuses to change a parameter
            mlflow.log_params({_mlflow_key(key): value for key, value in flatten(opening.config).items()})

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None:
        # Tables go first. A step that fails is sent again, which replaces files but would repeat metrics.
        for key, table in tables.items():
            self._log_table(f"{key}/step_{step}.json", table)
        self._mlflow.log_metrics({_mlflow_key(key): value for key, value in scalars.items()}, step)

    def _log_table(self, path: str, table: SampleTable) -> None:
        """Log a table as a file, and list it among the newest tables.

        MLflow's own `log_table` lists every table in one tag, and fails for good once that tag is full.
        """
        self._mlflow.log_dict({"columns": table.columns, "data": table.rows}, path)
        others = [entry for entry in self._tables if entry["path"] != path]
        self._tables = [*others, {"path": path, "type": "table"}][-_MAX_MLFLOW_TABLES:]
        self._mlflow.set_tag(_MLFLOW_TABLES, json.dumps(self._tables))

    def close(self, ending: Ending) -> None:
        self._mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])


class Swanlab(Client):
    def __init__(self, opening: TrackerStart) -> None:
        import swanlab

        self._swanlab = swanlab
        self.id = opening.id or uuid.uuid4().hex[:21]
        options = opening.options
        swanlab.init(
            **opening.given("project", "group", "tags", "mode"),
            workspace=options["entity"] or None,
            description=options["notes"] or None,
            log_dir=str(opening.home),
            id=self.id,
            name=opening.name,
            resume="allow",
            config=opening.config,
            on_online_error="raise",  # or it would stay offline for the whole run, and not say so
            settings=swanlab.Settings(probe=swanlab.Settings.Probe(git=False)),  # a remote's URL can hold a token
        )

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None:
        texts = {}
        for key, table in tables.items():
            texts[key] = [self._swanlab.Text(_as_text(SampleTable(table.columns, [row]))) for row in table.rows]
        self._swanlab.log(scalars | texts, step=step)

    def close(self, ending: Ending) -> None:
        self._swanlab.finish({"finished": "success", "stopped": "aborted", "failed": "crashed"}[ending])


class Trackio(Client):
    def __init__(self, opening: TrackerStart) -> None:
        import trackio

        self._table = trackio.Table
        self.id = opening.unique_name
        self._run = trackio.init(
            **opening.given("project", "group", "space_id"),
            name=self.id,  # by which it finds a run again
            resume="allow" if opening.id else "never",
            config=opening.config,
            private=True,
            embed=False,
        )

    def log(self, step: int, scalars: Metrics, tables: dict[str, SampleTable]) -> None:
        converted = {key: self._table(columns=table.columns, data=table.rows) for key, table in tables.items()}
        self._run.log(scalars | converted, step=step)

    def close(self, ending: Ending) -> None:
        self._run.finish()


CLIENTS: dict[str, Callable[[TrackerStart], Client]] = {
    "wandb": Wandb,
    "tensorboard": Tensorboard,
    "mlflow": Mlflow,
    "swanlab": Swanlab,
    "trackio": Trackio,
}


def _as_text(table: SampleTable) -> str:
    """Return a table as lines of "column: value", with a blank line between its rows."""
    rows = ("\n".join(f"{name}: {cell}" for name, cell in zip(table.columns, row, strict=True)) for row in table.rows)
    return "\n\n".join(rows)


def _mlflow_key(key: str) -> str:
    """Replace what MLflow refuses in a key: unusual characters, and path segments that are empty or only dots.

    A data set's name or the name of a reward's part may hold either.
    """
    return re.sub(r"[^\w./ -]|(?<![^/])(\.+(?![^/])|/|$)", "_", key)[:250]
