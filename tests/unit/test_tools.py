"""Tools, and the forms in which models call them."""

import json

import pytest
from transformers.utils import get_json_schema

from nemo_rl import UserError
from nemo_rl.data.chat import probes
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.user_code import UserCode
from tests.support.scripted import byte_template, call, observations, task, theatre

TOOLS = '''
import time
from typing import Literal

def weather(city: str, days: int, unit: Literal["C", "F"] = "C"):
    """Tell the weather.

    Args:
        city: Where
        days: For how long
        unit: The scale
    """
    return {"city": city, "degrees": [20] * days, "unit": unit}

async def secret(task, schema: str):
    return task.row[schema]

def slow():
    time.sleep(5)

def add(a, b):
    return a + b

def odd(lock: time.struct_time): ...
'''


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


def test_the_schema_is_the_one_that_transformers_derives(file):
    with theatre(tools=[f"{file}:weather"]) as play:
        (schema,) = play.prepare(task())[0].tools
    assert schema["function"]["parameters"]["properties"]["unit"].pop("default") == "C"
    assert schema == get_json_schema(UserCode.read(f"{file}:weather", "").load())


@pytest.mark.parametrize(
    ("line", "shown", "errors"),
    [
        (call("weather", city="Oslo", days="2"), '{"city": "Oslo", "degrees": [20, 20], "unit": "C"}', 0),
        (call("secret", schema="key"), "hidden", 0),
        (call("secret", schema="none"), "Error: KeyError: 'none'", 1),
        (call("secret", schema="key", task=1), "Error: task: Extra inputs", 1),
        (call("weather", city="Oslo"), "Error: days: Field required", 1),
        (call("wether"), "Error: there is no such tool, only: weather, secret, slow", 1),
        (call("slow"), "Error: the call took more than 0.5 seconds", 1),
        ('<tool_call>\n{"name": "weather", \n</tool_call>', "Error: malformed call", 1),
        ("<tool_call>[1]</tool_call>", "Error: malformed call", 1),
        pytest.param("<tool_call>" + "[" * 3000, "Error: malformed call", 1, id="deep"),
    ],
)
def test_what_comes_of_a_call_is_an_observation(file, line, shown, errors):
    with theatre(tools=[f"{file}:{name}" for name in ("weather", "secret", "slow")], tool_timeout=0.5) as play:
        episode = play.play(line, "done", on=task(key="hidden"))
    assert observations(episode)[0].startswith(shown) and episode.metrics["env/tool_errors"] == errors
    assert len(episode.samples(0)) == 1 and shown in play.actor.seen[1]


def test_calls_past_the_limit_of_a_turn_are_not_run():
    with theatre(tools=["calculator"], max_calls_per_turn=1) as play:
        episode = play.play(call("calculator", expression="1") + call("calculator", expression="2"), "done")
    assert observations(episode) == ["1", "Error: the limit of calls in a turn is 1"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "chatml", "qwen3_5_think"])
def test_a_model_s_own_form_of_a_call_is_read_and_goes_back_into_its_template(name):
    function = {"name": "calculator", "arguments": {"expression": "6 * 7"}}
    chat = [*task().messages, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}]
    with theatre(name, tools=["calculator"], check_tokens=True) as play:
        template, tools = byte_template(name), play.prepare(task())[0].tools
        written = write_turn(template, chat, tools).reply.partition(template.stop_text)[0]
        episode = play.play(written, "done")
    assert observations(episode) == ["42"] and episode.metrics["token_mismatch"] == 0


def test_a_call_in_tags_may_be_malformed_or_only_thought_of():
    good = "<tool_call>\n<function=calculator>\n<parameter=expression>\n1\n</parameter>\n</function>\n</tool_call>"
    with theatre("qwen3_5_think", tools=["calculator"]) as play:
        (shown,) = observations(
            play.play(f"Hm.\n</think>\n\n{good.replace('function=', 'function ')}", f"{good}</think>No.")
        )
    assert shown.startswith("Error: malformed call")


def test_transformers_reads_a_call_by_a_response_template():
    fields = {"tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}}
    form = {"start_anchor": "<|im_start|>assistant\n", "fields": fields | {"content": {"content": "text"}}}
    form["defaults"] = {"role": "assistant", "by": "transformers"}
    message = ReplyReader(byte_template(), form).read(call("f", a=1), "<|im_start|>assistant\n", probes.TOOLS, 1)
    assert (message["by"], message["tool_calls"][0]["function"]) == (
        "transformers",
        {"name": "f", "arguments": {"a": 1}},
    )


def test_the_calculator_computes_and_does_nothing_else():
    results = {"2^10 + 1": "1025", "0.1 + 0.2": "0.3", "-sqrt(16) // 3": "-2", "9**9**9": "Error: the result is too"}
    results |= {"1/0": "Error: ZeroDivisionError", "open('x')": "Error: use only", "'a' * 9": "Error: use only"}
    with theatre(tools=["calculator"]) as play:
        shown = observations(play.play("\n".join(call("calculator", expression=e) for e in results), "done"))
    assert all(text.startswith(start) for text, start in zip(shown, results.values(), strict=True)), shown


ENTRY = {"name": "sum", "description": "Adds", "function": "add"}
ENTRY["parameters"] = [{"name": name, "type": "number"} for name in "ab"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_names_and_describes_functions(file, encoding):
    file.with_suffix(".yaml").write_text(f"tools:\r\n- {json.dumps(ENTRY)}\r\n- function: tools.py:weather", encoding)
    with theatre(tools=[str(file.with_suffix(".yaml"))]) as play:
        episode = play.play(call("sum", a=1, b=2), "done")
    assert observations(episode) == ["3"]
    assert [tool["function"]["description"] for tool in episode.task.tools] == ["Adds", "Tell the weather."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no `tools`"),
        ("- 1", "the file"),
        ("a: 1\ntools: [", "line 2 is not valid YAML"),
        ("tools: [{funtion: add}]", r"tools\.0\.fun"),
        ("tools: [{function: ad}]", "no such function"),
        ("tools: [{function: add}]", "`a` of `add` .* needs a type"),
        ("tools: [{function: odd}]", "need types that JSON has"),
        ("tools: [{function: add, parameters: [{name: a}]}]", "`b` is in only one"),
        ("tools: [{function: slow}, {function: slow}]", "two tools are named `slow`"),
        ("mcpServers: {a: {}}", "set url"),
        ("mcpServers: {a: {url: '${oc.env:NO_SUCH_NAME}'}}", "NO_SUCH_NAME"),
    ],
)
def test_a_mistake_in_a_file_of_tools_is_named(file, text, message):
    file.with_suffix(".yaml").write_text(text)
    with pytest.raises(UserError, match=message), theatre(tools=[str(file.with_suffix(".yaml"))]):
        pass
