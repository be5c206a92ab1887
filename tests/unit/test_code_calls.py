"""The code environment names the functions that a row's tests call."""

import json
from types import SimpleNamespace

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.environments.standard.code import Code


@pytest.mark.parametrize(
    ("row", "calls"),
    [
        ({"test_list": ["assert twice_over(4) == 8"], "test_setup_code": ""}, "`twice_over(4)`"),
        ({"test_list": ["assert math.isclose(area(2), 8)", "assert area(3) == 8"]}, "`area(2)`"),
        ({"test_list": ["assert set([8]) == set(both(1))", "assert f(Pair(1)) == 8"]}, "`both(1)` and `f(Pair(1))`"),
        ({"test_list": ["assert sum(3, 5) == 8"]}, "`sum(3, 5)`"),
        ({"test_list": ["assert doubles(4) == 8"]}, "`doubles(4)`"),
        ({"test_list": ["assert Solution().twice(4) == 8"]}, "`Solution().twice(4)`"),
        ({"test_list": ["def test_it():\n    got = twice(4)\n    assert len(got) == 8"]}, "`twice(4)`"),
        ({"prompt": "Double.", "test": "def check(f):\n    assert f(4) == 8", "entry_point": "go"}, "`go(...)`"),
        ({"prompt": "Double.", "input_output": {"fn_name": "go", "inputs": [[4]], "outputs": [8]}}, "`go(...)`"),
        ({"prompt": "Write twice_over.", "test_list": ["assert twice_over(4) == 8"]}, None),
    ],
)
def test_the_prompt_names_the_function_and_not_its_result(tmp_path, row, calls):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"text": "Write a function that doubles a number."} | row))
    (task,) = Loader(DataConfig(dataset_name=str(path)), 0, RowParser.task).load()[0].table
    services = SimpleNamespace(sandbox=None, options=SimpleNamespace(code=None))
    prompt = Code(services).prepare(task).question
    assert prompt.startswith(row.get("prompt", "Write a function that doubles"))
    assert prompt.endswith(f"The tests call {calls}." if calls else "block.")
    assert "8" not in prompt
