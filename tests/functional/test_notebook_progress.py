"""The console in a real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient

OPEN = """
from contextlib import ExitStack

from nemo_rl.config.logger import LoggerConfig
from nemo_rl.tracking.console import Console

stack = ExitStack()
console = stack.enter_context(Console(LoggerConfig()).open())
list(console.track("Reference log-probs", range(5000)))
console.begin(0, 3)
for step in (1, 2, 3):
    console.step(step, 3, {"train/loss": 1})
"""
GO_ON = "console.begin(3, 9); console.step(4, 9, {}); stack.close()"
QUIET = "with Console(LoggerConfig(console=False)).open() as quiet: quiet.begin(0, 1); quiet.step(1, 1, {})"


def test_a_cell_has_plain_lines_and_one_bar_that_is_updated_in_place():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (OPEN, GO_ON, QUIET)])
    first, second, quiet = NotebookClient(notebook).execute().cells

    def bars(cell):
        return [output.data["text/plain"] for output in cell.outputs if output.output_type == "display_data"]

    def printed(cell):
        return "".join(output.text for output in cell.outputs if output.output_type == "stream")

    assert bars(first) == ["Training 3/3"]
    assert printed(first) == "".join(f"step {step}/3 | loss +1.0000\n" for step in (1, 2, 3))
    assert bars(second) == ["Training 4/9"]
    assert printed(second) == "step 4/9\n"
    assert quiet.outputs == []
