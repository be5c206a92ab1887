"""NeMo Gym's rows and options, as far as they need no Gym."""

import sys

import pytest

from nemo_rl import load_config
from nemo_rl.config.data import GYM_REQUEST, DataConfig
from nemo_rl.data.files import RawRow
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError
from tests.support.scripted import theatre

GYM = {"name": "nemo_gym", "nemo_gym": {"config": {"config_paths": ["my.yaml"]}}}


def parsed(request, **columns):
    row = RawRow({GYM_REQUEST: request, **columns}, "rows.jsonl, line 1")
    return RowParser(DataConfig(prompt_key=GYM_REQUEST), False).task(row, "rows")


def test_the_prompt_is_the_request_and_no_other_column():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ]
    request = {"input": items, "instructions": "Be exact.", "tools": [{"type": "function", "name": "add", "strict": 1}]}
    task = parsed(request, question="Other?", options=["x", "y"], expected_answer="B")
    assert [(message["role"], message["content"]) for message in task.messages] == [
        ("system", "Be exact."),
        ("user", "Add."),
        ("assistant", ""),
        ("tool", "1"),
    ]
    assert task.messages[2]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert task.tools == [{"type": "function", "function": {"name": "add"}}]
    assert task.answer == "B" and task.row[GYM_REQUEST] == request


def test_rows_whose_agent_writes_the_opening_are_kept_apart():
    first, second = (parsed({"input": [], "metadata": {"instance_id": name}}) for name in "ab")
    assert first.messages != second.messages


def test_a_row_without_a_request_is_named():
    with pytest.raises(UserError, match=r"line 1, column 'responses_create_params': this must be a request"):
        parsed("Add.")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grpo.env": GYM, "data.system_prompt": "Hi."}, "data.system_prompt: a nemo_gym environment has its own"),
        ({"grpo.env": GYM, "data.prompt_key": "question"}, "data.prompt_key: a nemo_gym environment has its own"),
        ({"grpo.env": GYM | {"tools": ["python"]}}, "nemo_gym conducts the whole chat itself"),
        ({"grpo.env.name": "nemo_gym"}, "needs nemo_gym.config"),
        ({"data.prompt_key": GYM_REQUEST}, "only the environment nemo_gym reads"),
    ],
)
def test_options_that_gym_would_ignore_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("grpo", overrides={"policy.model_name": "m", "data.dataset_name": "rows.jsonl"} | overrides)


def test_a_python_without_gym_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"grpo.env.nemo_gym.python: NeMo Gym's command `gym` is not on the PATH"):
        theatre(**GYM).__enter__()
    (tmp_path / "gym").touch(0o755)
    (tmp_path / "python").symlink_to(sys.executable)
    with pytest.raises(UserError, match=r"grpo.env.nemo_gym.python: NeMo Gym is not installed there"):
        theatre(**GYM).__enter__()
