"""What agent frameworks ask of a reply: forced calls, single calls, JSON, template options and the Responses API."""

import json
import os
import socket
import sys
from types import SimpleNamespace

import openai
import pydantic
import pytest
import torch

from nemo_rl.config.data import DataConfig
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.template import Template
from nemo_rl.environments.catalog import Environments
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.tokenizer import prepare_tokenizer
from nemo_rl.rollouts.agent import hosting_agents
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.runner import EpisodeRunner
from tests.support.engines import engines, publish
from tests.support.models import TEMPLATE, load_plain, plain_logprobs
from tests.support.scripted import byte_template, call, task, theatre

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
FUNCTIONS = [{"name": name, "description": "", "parameters": PARAMETERS} for name in ("double", "halve")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
HALVE = {"type": "function", "function": {"name": "halve"}}
CHAT = [{"role": "user", "content": "Go."}]
END = "<|im_end|>"

# A call of `halve` as each family's makers describe it: the opening that any call has, and the rest.
IN_JSON = '<tool_call>\n{"name": "', 'halve", "arguments": {"n": 4}}\n</tool_call>'
BARE = '{"name": "', 'halve", "parameters": {"n": 4}}'
IN_TAGS = "<tool_call>\n<function=", "halve>\n<parameter=n>\n4\n</parameter>\n</function>\n</tool_call>"
PLAIN = "cohere cohere2 gemma gemma3 lfm2 llama3 phi3 phi3_5 qwen2_5 qwen2_5_vl qwen3_instruct_2507 qwen3_vl"
THINKING_IN_TAGS = "nemotron_3_nano nemotron_3_super nemotron_3_ultra qwen3_5_think qwen3_6"
DEEPSEEK = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",  # noqa: RUF001
    'halve\n```json\n{"n": 4}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',  # noqa: RUF001
)
TEMPLATES = {  # the form of a call, and whether the model reasons first
    **dict.fromkeys(PLAIN.split(), (IN_JSON, False)),
    "qwen3": (IN_JSON, True),
    "deepseekv3": (DEEPSEEK, True),
    **dict.fromkeys(["llama3_1", "llama3_2"], (BARE, False)),
    **dict.fromkeys(THINKING_IN_TAGS.split(), (IN_TAGS, True)),
    "qwen3_5_nothink": (IN_TAGS, False),
}
QUICK = ("qwen2_5", "qwen3", "llama3_1", "gemma3", "qwen3_5_think", "nemotron_3_nano")

AGENT = """
import sys

def agent(base_url, api_key):
    sys.modules["agent_under_test"].act(base_url, api_key)
    return 1.0
"""


class Halved(pydantic.BaseModel):
    value: int


@pytest.fixture(scope="module")
def client():
    with openai.OpenAI(base_url="http://127.0.0.1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def as_agent(tmp_path, monkeypatch, client):
    """A function that makes an agent of a function of a client. It returns `env.agent` and a list of its results."""

    def install(function):
        results = []

        def act(base_url, api_key):
            results.append(function(client.with_options(base_url=base_url, api_key=api_key)))

        monkeypatch.setitem(sys.modules, "agent_under_test", SimpleNamespace(act=act))
        (tmp_path / "agent.py").write_text(AGENT)
        return f"{tmp_path}/agent.py:agent", results

    return install


@pytest.fixture
def play(as_agent):
    """A function that plays one episode. Each of the policy's lines answers one request to the engine."""

    def play(function, *lines, template="qwen2_5", **options):
        agent, results = as_agent(function)
        with theatre(template, agent=agent, max_episode_retries=0, **options) as stage:
            episode = stage.play(*lines)
        samples = episode.samples(0)
        trained = [stage.text(sample.tokens[sample.trained]) for sample in samples]
        return SimpleNamespace(result=results[0], episode=episode, trained=trained, seen=stage.actor.seen)

    return play


def ask(client, messages=CHAT, **fields):
    return client.chat.completions.create(model="policy", messages=messages, extra_body=fields).choices[0]


def call_and_answer(*, echo=lambda message: message, later=None, **fields):
    """An agent that asks with these fields, answers each call, and asks once more. It returns the first choice."""

    def agent(client):
        first = ask(client, tools=TOOLS, **fields)
        results = [{"role": "tool", "tool_call_id": each.id, "content": "2"} for each in first.message.tool_calls]
        ask(client, [*CHAT, echo(first.message.to_dict()), *results], tools=TOOLS, **later or {})
        return first

    return agent


def calls_of(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TEMPLATES]
)
def test_a_required_call_is_opened_in_the_template_s_form_and_only_the_rest_is_trained(play, name):
    (opening, rest), reasons = TEMPLATES[name]
    lines = [*(["\nHm.\n</think>"] if reasons else []), rest, "Two."]
    played = play(call_and_answer(tool_choice="required"), *lines, template=name)
    assert (played.result.finish_reason, calls_of(played.result)) == ("tool_calls", [("halve", {"n": 4})])
    assert played.seen[-2].endswith(opening)
    end = byte_template(name).stop_text
    assert "".join(played.trained) == f"{''.join(lines[:-1])}{end}Two.{end}"
    assert played.episode.metrics["turns"] == 2


@pytest.mark.parametrize("sample_per_turn", [False, True])
def test_a_named_function_is_called_once_after_the_reasoning(play, sample_per_turn):
    lines = "\nHm.\n</think>", '"n": 4}}\n</tool_call>\n' + call("double", n=1), "Two."
    agent = call_and_answer(tool_choice=HALVE, logprobs=True)
    played = play(agent, *lines, template="qwen3", sample_per_turn=sample_per_turn)
    assert calls_of(played.result) == [("halve", {"n": 4})]
    first = '\nHm.\n</think>"n": 4}}\n</tool_call>'
    assert played.trained == ([first, f"Two.{END}"] if sample_per_turn else [f"{first}Two.{END}"])
    entries = played.result.logprobs.content
    assert "".join(entry.token for entry in entries if entry.logprob is not None) == first
    assert "".join(entry.token for entry in entries) == f"<think>\nHm.\n</think>\n\n{call('halve', n=4)}"
    assert played.episode.reply_lengths == [len(entries), 5]  # the penalty for length sees whole replies


def test_reasoning_that_the_policy_abandons_is_closed_for_it(play):
    played = play(
        lambda client: ask(client, tools=TOOLS, tool_choice="required"), "\nNo.", IN_JSON[1], template="qwen3"
    )
    assert calls_of(played.result) == [("halve", {"n": 4})]
    assert played.seen[1].endswith(f"<think>\nNo.\n</think>\n\n{IN_JSON[0]}")
    assert played.trained == [f"\nNo.{END}", IN_JSON[1] + END]


@pytest.mark.parametrize("max_tokens", [12, 30, 50], ids=["in the reasoning", "before the opening", "in the call"])
def test_a_forced_call_that_runs_out_of_tokens_says_so(play, max_tokens):
    def agent(client):
        return ask(client, tools=TOOLS, tool_choice="required", max_tokens=max_tokens, return_token_ids=True)

    played = play(agent, "\nHm.\n</think>", IN_JSON[1], template="qwen3")
    assert (played.result.finish_reason, played.episode.stop_reason) == ("length", "length")
    assert not played.result.message.tool_calls
    assert len(played.result.token_ids) <= max_tokens


@pytest.mark.parametrize(("rest", "name"), [('halve", "arguments": {"n": }}', "halve"), ("?!", "unnamed")])
def test_a_malformed_forced_call_is_neither_repaired_nor_tokenised_again(play, rest, name):
    played = play(call_and_answer(tool_choice="required"), rest, "Sorry.")
    (made,) = played.result.message.tool_calls
    assert (made.function.name, made.function.arguments) == (name, IN_JSON[0] + rest)
    assert played.trained == [f"{rest}{END}Sorry.{END}"]


def test_a_tool_that_needs_arguments_has_them_opened_and_a_malformed_call_ends_the_reply(play):
    tools = [{"type": "function", "function": {"name": "halve", "parameters": PARAMETERS | {"required": ["n"]}}}]
    played = play(
        lambda client: ask(client, tools=tools, tool_choice="required", parallel_tool_calls=False),
        'n": }}\n</tool_call> and more',
    )
    assert played.seen[0].endswith('<tool_call>\n{"name": "halve", "arguments": {"')
    assert played.trained == ['n": }}\n</tool_call>']


def test_without_parallel_calls_no_second_call_is_served_or_trained(play):
    both = f"{call('halve', n=4)}\n{call('double', n=1)}"
    assert len(calls_of(play(call_and_answer(), both, "Two.").result)) == 2
    played = play(call_and_answer(parallel_tool_calls=False), both, "Two.")
    assert calls_of(played.result) == [("halve", {"n": 4})]
    assert played.trained == [f"{call('halve', n=4)}Two.{END}"]


def test_a_closing_tag_in_the_reasoning_or_in_an_argument_does_not_end_the_reply(play):
    lines = f"<think>\n{call('double', n=1)}", f'\n</think>\n\n{IN_JSON[0]}halve", "arguments": {{"n": "</tool_call>'
    lines += '"}}\n</tool_call>', "Two."
    played = play(call_and_answer(parallel_tool_calls=False), *lines, template="qwen3")
    assert calls_of(played.result) == [("halve", {"n": "</tool_call>"})]
    assert played.trained == ["".join(lines) + END]


def test_a_list_of_calls_where_one_is_allowed_is_served_as_the_text_that_is_trained(play):
    both = json.dumps([{"name": name, "parameters": {}} for name in ("halve", "double")])
    played = play(lambda client: ask(client, tools=TOOLS, parallel_tool_calls=False), both, template="llama3_1")
    assert (played.result.message.content, played.result.message.tool_calls) == (both, None)


@pytest.mark.parametrize("turn_format", ["chat", "appended"])
def test_template_options_reach_each_turn_s_prompt(play, turn_format):
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    agent = call_and_answer(tool_choice="required", later=options, **options)
    played = play(agent, IN_TAGS[1], "Two.", template="qwen3_5_think", turn_format=turn_format, check_tokens=True)
    expected = byte_template("qwen3_5_think").tokenizer.apply_chat_template(
        CHAT, TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert played.seen[0] == expected + IN_TAGS[0]
    assert played.seen[1].endswith("<think>\n\n</think>\n\n")
    assert (len(played.trained), played.episode.metrics["token_mismatch"]) == (1, 0)


def test_template_options_hold_for_one_request(play):
    def agent(client):
        ask(client, reasoning_effort="none")
        ask(client)

    first, second = play(agent, "a", "b", template="qwen3").seen
    assert first == f"{second}<think>\n\n</think>\n\n"


def test_template_options_override_the_run_s(play, tiny_model):
    source = "{{ mood }}" + TEMPLATE
    config = PolicyConfig(model_name=tiny_model(), chat_template=source, chat_template_kwargs={"mood": "glad"})

    def agent(client):
        ask(client, chat_template_kwargs={"mood": "sad"})
        ask(client)

    seen = play(agent, "a", "b", template=Template(prepare_tokenizer(config, tiny_model())[0])).seen
    assert [text.partition("<bos>")[0] for text in seen] == ["sad", "glad"]


def test_a_request_that_cannot_be_honoured_is_refused_by_name(play):
    names = ["enable_thinking", "messages", "tools", "custom_tools", "builtin_tools", "system_message", "bos_token"]
    names += ["chat_template", "tokenize", "add_generation_prompt", "conversation", "raise_exception", "a b"]
    takes = "this is not an option of the chat template. It takes date_string, tools_in_user_message."
    cases = [({"chat_template_kwargs": {name: "x"}}, f"chat_template_kwargs.{name}: {takes}") for name in names]
    cases += [
        ({"chat_template_kwargs": {"date_string": 5}}, "messages or chat_template_kwargs: the chat template refuses"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs: "),
        ({"reasoning_effort": "high"}, f"reasoning_effort: {takes}"),
        ({"tool_choice": "required"}, "tool_choice: it asks for a call, and the request has no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice: "),
        ({"tool_choice": HALVE, "tools": TOOLS[:1]}, "tool_choice: none of the request's tools is named 'halve'"),
        ({"tool_choice": HALVE, "tools": TOOLS, "max_tokens": 5}, "max_tokens: "),
        ({"response_format": {"type": "json_schema"}}, "response_format: "),
        ({"store": True}, "store: "),
    ]

    def agent(client):
        refusals = []
        for fields, _ in cases:
            try:
                ask(client, **fields)
            except openai.BadRequestError as error:
                refusals.append(error.body["message"])
        ask(client, chat_template_kwargs={"date_string": "{{ 6 * 7 }}"}, store=False, metadata={"run": "1"})
        return refusals

    played = play(agent, "a", template="llama3_1")
    for refusal, (_, start) in zip(played.result, cases, strict=True):
        assert refusal.startswith(start)
    assert "Today Date: {{ 6 * 7 }}\n" in played.seen[0]


def test_typed_output_is_asked_for_and_comes_without_the_reasoning(play):
    def agent(client):
        chat = [{"role": "system", "content": "One."}, {"role": "system", "content": "Two."}, *CHAT]
        return client.chat.completions.parse(model="policy", messages=chat, response_format=Halved).choices[0].message

    played = play(agent, "Hm.\n</think>", 'value": 2}', template="qwen3_5_think")
    assert (played.result.parsed, played.result.reasoning_content) == (Halved(value=2), "Hm.")
    system = played.seen[0].partition(END)[0]
    assert "One.\n\nTwo.\n\n" in system and '"required": ["value"]' in system
    assert played.trained == [f'Hm.\n</think>value": 2}}{END}']


@pytest.mark.parametrize(
    "changes",
    [{"content": "<think>\n\nHm.\n\n</think>\n\n\n"}, {"content": None, "reasoning_content": "\nHm.\n"}],
    ids=["as pydantic-ai", "as LiteLLM"],
)
def test_a_reply_keeps_its_tokens_when_a_client_rearranges_the_reasoning(play, changes):
    line = '<think>\nHm.\n</think>\n\n<tool_call>{"name":"halve","arguments":{"n":4}}</tool_call>'
    played = play(call_and_answer(echo=lambda message: message | changes), line, "Two.", template="qwen3")
    assert played.trained == [f"{line}{END}Two.{END}"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_api_plays_the_same_episode_as_a_chat(play, stream):
    def agent(client):
        def respond(items, **fields):
            fields |= {"model": "policy", "input": items, "tools": [{"type": "function"} | f for f in FUNCTIONS]}
            if not stream:
                return client.responses.create(**fields)
            with client.responses.stream(**fields) as events:
                return events.get_final_response()

        first = respond("Go.", tool_choice={"type": "function", "name": "halve"})
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
        return respond([*CHAT, *(item.to_dict() for item in first.output), result])

    lines = "\nHm.\n</think>", '"n":4}}\n</tool_call>', "Two."
    played = play(agent, *lines, template="qwen3")
    assert played.result.output_text == "Two."
    openai.types.responses.Response.model_validate(played.result.to_dict())
    as_chat = play(call_and_answer(tool_choice=HALVE), *lines, template="qwen3")
    assert (played.seen, played.trained) == (as_chat.seen, as_chat.trained)


def test_the_responses_api_pairs_outputs_by_id_and_shows_nothing_that_was_left_out(play):
    def agent(client):
        tools = [{"type": "function", "strict": None} | function for function in FUNCTIONS]
        calls = [
            {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in ("double", "halve")
        ]
        outputs = [
            {"type": "function_call_output", "call_id": name, "output": f"by {name}"} for name in ("halve", "double")
        ]
        summary = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
        with pytest.raises(openai.BadRequestError, match="a tool has the type `function`"):
            client.responses.create(model="policy", input="Go.", tools=[{"type": "custom", "name": "shell"}])
        with pytest.raises(openai.BadRequestError, match="no call with the id 'halve'"):
            client.responses.create(model="policy", input=[*CHAT, calls[0], *outputs], tools=tools)
        return client.responses.create(model="policy", input=[*CHAT, summary, *calls, *outputs], tools=tools)

    def as_chat(client):
        functions = [{"name": name, "arguments": "{}"} for name in ("double", "halve")]
        calls = [{"id": function["name"], "type": "function", "function": function} for function in functions]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": f"by {each['id']}"} for each in calls]
        messages = [*CHAT, {"role": "assistant", "tool_calls": calls}, *results]
        return client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)

    assert play(agent, "Done.").seen == play(as_chat, "Done.").seen


def test_the_log_probs_around_forced_tokens_are_the_model_s(as_agent, tiny_model):
    template = byte_template("qwen3")
    vocabulary = len(template.tokenizer)
    model = load_plain(folder := tiny_model(vocab_size=vocabulary))
    sampling = Sampling(200, temperature=0.7, stop_tokens=frozenset(range(0, vocabulary, 8)))
    agent, _ = as_agent(lambda client: ask(client, response_format={"type": "json_object"}))
    with (
        engines("builtin", folder, background=True, max_seq_len=400) as rig,
        Environments.open(EnvConfig(agent=agent, num_workers=1), "env") as environments,
    ):
        publish(rig.generation, model)
        stage = RolloutContext(
            rig.generation, PromptRenderer(template, 400, DataConfig()), ReplyReader(template), 400, vocabulary
        )
        with hosting_agents(EpisodeRunner(stage, environments), "m", Sampling(1)) as runner:
            episode = rig.generation.loop.run(runner.play(task(), sampling, "", 0, seed=0))
    samples = episode.samples(0)
    assert template.decode(samples[-1].tokens[~samples[-1].trained].tolist()).endswith('</think>\n\n{"')
    for sample in samples:
        tokens = sample.tokens.tolist()
        expected = plain_logprobs(model, tokens[:1], tokens[1:], 0.7)[sample.trained[1:]]
        recorded = torch.tensor(sample.columns["sampler_logprobs"][sample.trained])
        torch.testing.assert_close(recorded, expected, rtol=0, atol=1e-4)


def test_an_agent_s_own_client_goes_past_a_proxy(play, monkeypatch):
    def agent(shared):
        with openai.OpenAI(base_url=shared.base_url, api_key=shared.api_key, max_retries=0) as own:
            return ask(own)

    with socket.socket() as dead:  # bound and not listening, so it refuses every connection
        dead.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "example.org")
        monkeypatch.delenv("no_proxy", raising=False)
        assert play(agent, "Hello.").result.message.content == "Hello."
    assert os.environ["NO_PROXY"] == "example.org" and "no_proxy" not in os.environ
