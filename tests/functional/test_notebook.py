"""The example notebook, in a real Jupyter kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.runs import read_rows

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def run_notebook(folder, first_cell=None):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if first_cell:
        cells[0].source = first_cell
    NotebookClient(notebook, timeout=None, resources={"metadata": {"path": folder}}).execute()
    return cells


def value_of(cell):
    return next(output.data["text/plain"] for output in cell.outputs if output.output_type == "execute_result")


def test_it_trains_shows_progress_and_answers_as_its_export_does(tmp_path, tiny_model):
    *_, training, answers, exported = run_notebook(tmp_path, f"MODEL = {str(tiny_model())!r}\nSTEPS = 2")
    printed = "".join(output.text for output in training.outputs if output.output_type == "stream")
    assert [line.split(" |")[0] for line in printed.splitlines() if line.startswith("step")] == ["step 1/2", "step 2/2"]
    assert "\r" not in printed
    bars = [output.data["text/plain"] for output in training.outputs if output.output_type == "display_data"]
    assert bars == ["Training 2/2"]
    assert value_of(answers) == value_of(exported)


@pytest.mark.slow
def test_as_it_stands_it_learns(tmp_path):
    run_notebook(tmp_path)
    first, *_, last = read_rows(tmp_path / "results/notebook/metrics.jsonl")
    assert last["val/reward"] > first["val/reward"] + 0.2
