"""Marks that are only talked about, policies that loop, long chats, and chats that a reward model scores."""

import pytest
import transformers

from nemo_rl.config.data import DataConfig
from nemo_rl.data.chat.reasoning import reasoning_and_content
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.chat.transcripts import scored_text
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.messages import to_messages
from nemo_rl.data.task import Chat, Example
from nemo_rl.data.template import Template
from tests.support.chats import CASES, TOOLS, bracketed, byte_tokenizer, calling, encoded, shipped_with_trl, template_of
from tests.support.runs import say

ASK = say("user", "Any pears?")
OPENS_THINK = (CASES / "opens_think.jinja").read_text()
FIRST_CALL_ONLY = (CASES / "first_call_only.jinja").read_text()


def family(name):
    return template_of(shipped_with_trl(name))


def encode_row(template, target, *chats, limit=10**6):
    example = Example(tuple(map(Chat, chats)))
    return Encoder(template, DataConfig(), limit, target).encode_chunk([example])[0]


@pytest.mark.parametrize(
    ("reasoning", "content"),
    [
        ("So:\n```python\nf()\n```", "```python\nf()\n```"),
        ("I will say `f`", "`f` it is."),
        ('I will say "Bonjour."', '"Bonjour."'),
        ("They ask about `<think>` and `</think>`.", "Models write `<think>...</think>` first. It is 7."),
        ("Hm.", "text.split('</think>')[-1] or text.startswith(\"<think>\")"),
        ("Hm.", "使用`<think>`标签"),
    ],
)
def test_a_quoted_mark_is_text_and_a_closer_between_two_quotations_is_not(reasoning, content):
    assert reasoning_and_content(f"<think>{reasoning}</think>{content}") == (reasoning, content)
    reply = say("assistant", content) | {"reasoning_content": reasoning}
    assert write_turn(family("glm4_7"), [ASK, reply]).reply.startswith(f"{reasoning}</think>{content}")


def test_a_call_whose_code_quotes_a_mark_is_trained_and_read():
    template, reply = family("qwen3"), calling({"item": 'text.split("</think>")'}, reasoning_content="Hm.")
    prompt, text, _ = write_turn(template, [ASK, reply], TOOLS)
    message = ReplyReader(template).read(text.partition("<|im_end|>")[0], prompt, TOOLS)
    assert message["tool_calls"][0]["function"] == reply["tool_calls"][0]["function"]


def test_marks_of_no_known_family_that_the_generation_prompt_opens():
    source = OPENS_THINK.replace("think>", "reasoning>")
    template, reply = template_of(source), say("assistant", "Yes.") | {"reasoning_content": "Hm."}
    (text,) = bracketed(encoded(template, [ASK, reply])[0])
    assert text.endswith("assistant\n<reasoning>\n⟦Hm.\n</reasoning>\nYes.<|im_end|>\n⟧")
    assert ReplyReader(template).read("Perhaps 7", template.render([ASK], generation_prompt=True))["content"] == ""
    assert not encoded(template, [ASK, say("assistant", "a</reasoning>b</reasoning>c<reasoning>")])[0]


@pytest.mark.parametrize("value", [False, 2.5])
def test_a_template_that_loses_a_value_which_is_not_text_is_counted(value):
    call = "{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<k>{{ k }}</k>"
    source = OPENS_THINK.replace("{{ c.function | tojson }}", call + "<v>{{ v if v is string }}</v>{% endfor %}")
    assert encoded(template_of(source), [ASK, calling({"item": "a"})], tools=TOOLS)[0]
    assert not encoded(template_of(source), [ASK, calling({"item": value})], tools=TOOLS)[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm4_7", "<tool_call>stock<arg_key>item</arg_key><arg_value>a</arg_value><arg_key>least</tool_call>"),
        ("glm4_7", "<tool_call>stock<arg_key>item</arg_key><arg_value>a </tool_call> b</arg_value></tool_call>"),
        ("qwen3_5_think", "<tool_call>\n<function=stock>\n<parameter=item>\npear\n</function>\n</tool_call>"),
        # A policy that loops. Patterns that backtrack would take minutes over these.
        ("qwen3_5_think", "<tool_call>\n<function=stock>\n" + "<parameter=item>" * 50_000 + "</function></tool_call>"),
        ("glm4_7", "<tool_call>stock<arg_key>" + "\n" * 200_000 + "</tool_call>"),
        ("gemma4_v7", "<|tool_call>call:stock" + "\n" * 200_000),
        ("lfm2_2_5", "<|tool_call_start|>" * 50_000),
    ],
    ids=range(7),
)
def test_a_call_with_an_argument_that_is_not_whole_is_never_made(name, text):
    message = ReplyReader(family(name)).read(text, "", TOOLS)
    assert "malformed" in message and "tool_calls" not in message


def test_turns_past_the_cut_are_not_rendered_and_the_tokens_stay_the_same(monkeypatch):
    template, sizes = Template(byte_tokenizer(shipped_with_trl("qwen3"))), []
    chat = [ASK, say("assistant", "Yes. " * 200) | {"reasoning_content": "Hm."}] * 14
    whole = encode_row(template, "all", chat)
    render = template.render
    monkeypatch.setattr(template, "render", lambda given, *a, **k: sizes.append(len(given)) or render(given, *a, **k))
    cut = encode_row(template, "all", chat, limit=300)
    assert max(sizes) <= 14 and "Truncated" in cut.remarks[0].text
    expected = [sequence.tokens[:300] for sequence in whole.sequences if any(sequence.trained[:300])]
    assert expected and [sequence.tokens for sequence in cut.sequences] == expected


def test_results_beside_their_calls_become_messages_of_their_own():
    given = calling({"item": "pear"}, content="Forty.", tool_responses=[{"name": "stock", "response": {"count": 40}}])
    assert to_messages([given], "user", "line 1") == [
        calling({"item": "pear"}),
        say("tool", '{"count": 40}') | {"name": "stock"},
        say("assistant", "Forty."),
    ]


@pytest.mark.parametrize(
    "call",
    [
        {"type": "tool_use", "name": "stock", "input": {"item": "pear"}},
        {"type": "tool_call", "value": '{"name": "stock", "arguments": {"item": "pear"}}'},
    ],
    ids=["Anthropic", "LLaMA-Factory"],
)
def test_calls_and_results_that_are_parts_of_a_message(call):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "40"}]}
    chat = [say("assistant", [{"type": "reasoning", "value": "Hm."}, call]), say("user", [result])]
    assert to_messages(chat, "user", "line 1") == [
        calling({"item": "pear"}, reasoning_content="Hm."),
        say("tool", "40") | {"tool_call_id": "a"},
    ]


ONLY_THE_PROMPT_THINKS = FIRST_CALL_ONLY.removesuffix("{% endif %}") + "<think>{{ '\\n' }}{% endif %}"


@pytest.mark.parametrize("source", [shipped_with_trl("gptoss"), ONLY_THE_PROMPT_THINKS], ids=["another name", "none"])
def test_a_saved_template_writes_reasoning_content_whatever_name_it_has_for_it(source, tmp_path):
    template = Template(byte_tokenizer(source))
    template.used_features.add("reasoning")
    with template.with_used_shims() as tokenizer:
        tokenizer.save_pretrained(tmp_path)
    chat = [ASK, say("assistant", "Yes.") | {"reasoning_content": "Hm."}]
    prompt, reply, _ = write_turn(template, chat)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tokenize=False) == (
        prompt + reply
    )


def test_a_reward_model_s_row_that_loses_a_part_is_counted():
    pair = [ASK, calling({"item": "pears"}, {"item": "figs"})], [ASK, say("assistant", "No.")]
    row = encode_row(template_of(FIRST_CALL_ONLY), "score", *pair)
    assert not row.sequences and "several calls" in row.remarks[0].text

    pair = [ASK, say("assistant", "Yes.") | {"reasoning_content": "Hm."}], pair[1]
    row = encode_row(family("deepseek_r1_distill"), "score", *pair)
    assert len(row.sequences) == 2 and "hides the reasoning" in row.remarks[0].text


@pytest.mark.parametrize("name", ["gptoss", "mistral_medium_3_5", "glm4_7", "llama3_1"])
def test_a_reward_model_reads_an_episode_as_it_read_its_rows_and_no_reply_stops_it(name):
    template = family(name)
    episode = [calling({"item": "pear"}), say("tool", "FORTY"), say("assistant", "Plenty.")]
    assert scored_text(template, [ASK], episode, TOOLS) == template.render([ASK, *episode], TOOLS)

    end = template.stop_text
    for first in (calling({"item": "ONE"}, {"item": f"TWO{end}"}), say("assistant", "ONE TWO"), say("assistant", "")):
        text = scored_text(template, [ASK], [first, *episode[1:2], say("assistant", "")], TOOLS)
        assert "FORTY" in text and f'TWO{end}"' not in text
        assert ("ONE" in text and "TWO" in text) or first == say("assistant", "")
