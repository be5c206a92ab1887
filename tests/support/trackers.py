"""Reading back what each tracker has stored."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple


class Stored(NamedTuple):
    runs: set
    points: list  # (step, key, value)
    text: str


def _text_under(folder, pattern):
    return "".join(path.read_text() for path in folder.rglob(pattern))


def read_wandb(run_folder):
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb reads its own log only to upload it
    from wandb.proto.wandb_internal_pb2 import Record

    runs, points, text = set(), [], _text_under(run_folder / "wandb", "*.table.json")
    for path in sorted((run_folder / "wandb").glob("offline-run-*/run-*.wandb")):
        reader = WBDataStoreReader()
        reader.open(path)
        while data := reader.scan():
            if (record := Record.FromString(data)).HasField("run"):
                runs.add(record.run.run_id)
                text += str(record.run)
            for item in record.history.item:
                points.append(
                    (record.history.step.num, item.key or ".".join(item.nested_key), json.loads(item.value_json))
                )
    return Stored(runs, points, text)


def read_tensorboard(run_folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_folder / "tensorboard"), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False)
    tags = events.Reload().Tags()
    points = [(event.step, tag, event.value) for tag in tags["scalars"] for event in events.Scalars(tag)]
    texts = [event.tensor_proto.string_val[0].decode() for tag in tags["tensors"] for event in events.Tensors(tag)]
    return Stored({"one folder"}, points, "".join(texts))


def read_mlflow(run_folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run_folder.parent}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    points = [
        (point.step, key, point.value)
        for run in runs
        for key in run.data.metrics
        for point in client.get_metric_history(run.info.run_id, key)
    ]
    text = _text_under(run_folder.parent / "mlruns", "*.json") + "".join(str(run.data.params) for run in runs)
    return Stored({run.info.run_id for run in runs}, points, text)


def read_swanlab(run_folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    runs, points, text = set(), [], _text_under(run_folder / "swanlab", "*.txt")
    for path in sorted((run_folder / "swanlab").glob("run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        for record in map(Record.FromString, reader):
            if record.HasField("start"):
                runs.add(record.start.id)
            if record.HasField("scalar"):
                points.append((record.scalar.step, record.scalar.key, record.scalar.value.number))
    return Stored(runs, points, text + _text_under(run_folder / "swanlab", "config.yaml"))


def read_trackio(run_folder):
    with closing(sqlite3.connect(run_folder.parent / "trackio/sums.db")) as database:
        rows = database.execute("select run_id, step, metrics from metrics").fetchall()
        configs = database.execute("select config from configs").fetchall()
    points = [(step, key, value) for _, step, metrics in rows for key, value in json.loads(metrics).items()]
    return Stored({run for run, _, _ in rows}, points, f"{points}{configs}")


def by_step(points, keys):
    found = defaultdict(dict)
    for step, key, value in points:
        if key in keys:
            assert key not in found[step], f"{key} was logged twice at step {step}"
            found[step][key] = value
    return found
