"""The files that a run leaves in `logger.log_dir`."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self._metrics = path / "metrics.jsonl"
        self._config = path / "config.yaml"
        self._marker = path / "run.json"

    def records(self) -> list[Path]:
        """What an earlier run has written here."""
        if (
            self._marker.exists()
            and (version := json.loads(self._marker.read_bytes())["format_version"]) > FORMAT_VERSION
        ):
            raise UserError(f"logger.log_dir: {self.path} was written by a newer release (format {version})")
        paths = [self._config, self._metrics, self.path / "rollouts", self.path / "validation", self.model]
        return [path for path in paths if path.exists()]

    def begin(self, config: str, step: int) -> None:
        """Make ready to go on after `step`. What was logged past it is about to be done again."""
        self._marker.write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n", encoding="utf-8")
        self._config.write_text(config, encoding="utf-8")
        rewound = self._metrics.with_suffix(".partial")
        rewound.write_text("".join(_line(row) for row in self.history() if row["step"] <= step), encoding="utf-8")
        rewound.replace(self._metrics)
        for kind in ("rollouts", "validation"):
            for path in (self.path / kind).glob("step_*.jsonl"):
                if (number := path.stem.removeprefix("step_")).isdecimal() and int(number) > step:
                    path.unlink()

    def history(self) -> list[dict[str, Any]]:
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        return [json.loads(line) for line in lines if line.endswith(b"\n")]  # a kill can cut the last one short

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line({"step": step} | finite))

    def write_rows(self, kind: str, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        (self.path / kind / f"step_{step}.jsonl").write_text("".join(map(_line, rows)), encoding="utf-8")


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"
