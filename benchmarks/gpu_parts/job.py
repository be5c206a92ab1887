"""What a part is given, and how it reports. The runner imports this, so it must not import torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float | str]


@dataclass(frozen=True)
class Job:
    folder: Path  # for the results
    scratch: Path  # shared by the parts, and removed after them
    rehearse: bool = False
    tflops: float | None = None  # the GPU's peak, if the user gave it
    part: str = ""
    seconds: float = 0.0  # that the part has

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda:0"

    @property
    def results_file(self) -> Path:
        return self.folder / "results.jsonl"

    @property
    def report_file(self) -> Path:
        return self.folder / "report.md"

    @property
    def log_file(self) -> Path:
        return self.folder / "parts.log"

    def report(self, name: str, figures: Figures, ok: bool = True) -> None:
        """Write a result at once. One that is not `ok` fails the part, which goes on. It replaces any of that name."""
        self.write("result", name=name, figures=figures, ok=ok)

    def not_exercised(self, what: str) -> None:
        """Say what a rehearsal of this part leaves for a GPU to show."""
        self.write("not exercised", what=what)

    def write(self, kind: str, **fields: Any) -> None:
        with self.results_file.open("a") as file:
            file.write(json.dumps({"part": self.part, "kind": kind, **fields}) + "\n")

    def read(self, kind: str) -> list[dict[str, Any]]:
        """Return the records of one kind that any part has written so far."""
        records = map(json.loads, self.results_file.read_text().splitlines())
        return [record for record in records if record["kind"] == kind]
