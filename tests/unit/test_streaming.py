"""Streamed replies: when their chunks leave, and that they add up to the reply that comes without a stream."""

import queue
import random
import threading
from functools import partial

import openai
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nemo_rl.data.template import Template
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.rollouts.endpoint.bodies import ChatBody, TextBody
from nemo_rl.rollouts.endpoint.drafts import IncrementalDecoder
from tests.support.engines import TOKENIZER, engines, generate, publish
from tests.support.models import load_plain
from tests.support.scripted import byte_template, call
from tests.support.serving import RecitingEngine, RecitingWorker, greedy_reply, listening, served, service_of

CHAT = [{"role": "user", "content": "1+1?"}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object"}}}]
PATIENCE = 60  # seconds, after which a test that would hang fails


class GatedWorker(EngineWorker):
    """The real worker. With a `gate`, each step that samples waits for a permit."""

    def __init__(self, slot, spec):
        super().__init__(slot, spec)
        self.gate, self.error, self.sampled, self.reports, self.aborted = None, None, 0, 0, queue.SimpleQueue()
        step, abort = self._engine.step, self._engine.abort

        def gated_step():
            if self.gate and self._open:
                assert self.gate.acquire(timeout=PATIENCE)
            if self.error and self._open:
                raise self.error
            progress = step()
            self.sampled += len(progress)
            return progress

        def noted_abort(ids):
            abort(ids)
            self.aborted.put(list(self._engine._running))

        self._engine.step, self._engine.abort = gated_step, noted_abort

    def advance(self, *arguments):
        reports = super().advance(*arguments)
        self.reports += len(reports)
        return reports


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_plain(tiny_model())


@pytest.fixture
def gated(tiny_model, model):
    with (
        engines("builtin", tiny_model(), background=True, kind=GatedWorker) as rig,
        served(rig.generation, length=128) as url,
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        publish(rig.generation, model)
        yield client, rig.generation.workers.workers[0]._instance, rig.generation


def ask(client, **fields):
    return client.chat.completions.create(model="m", messages=CHAT, temperature=0, **fields)


def test_each_chunk_arrives_before_the_next_token_is_sampled(gated, model):
    client, worker, _ = gated
    expected = greedy_reply(model, TOKENIZER, CHAT, 12)
    assert len(expected) == 12
    worker.gate = threading.Semaphore(1)
    pieces = []
    for chunk in ask(client, max_tokens=12, stream=True, logprobs=True):
        pieces.append(chunk.choices[0])
        assert worker.sampled == len(pieces)
        worker.gate.release()
    assert [piece.delta.content for piece in pieces] == [TOKENIZER.decode([token]) for token in expected]
    assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]
    worker.gate = None
    streamed = [entry.logprob for piece in pieces for entry in piece.logprobs.content]
    whole = ask(client, max_tokens=12, logprobs=True).choices[0].logprobs.content
    assert streamed == pytest.approx([entry.logprob for entry in whole], abs=1e-5)


def test_a_response_that_is_not_streamed_is_reported_once_even_beside_a_stream(gated):
    client, worker, generation = gated
    ask(client, max_tokens=40, extra_body={"min_tokens": 40})
    assert worker.reports == 1
    worker.gate = threading.Semaphore(1)
    stream = ask(client, max_tokens=40, stream=True, extra_body={"min_tokens": 40})
    worker.gate.release(1000)
    generate(generation, [[5, 6]], Sampling(30))
    list(stream)
    assert worker.reports == 1 + 40 + 1


def test_a_client_that_leaves_frees_its_place(gated):
    client, worker, _ = gated
    worker.gate = threading.Semaphore(1)
    with ask(client, max_tokens=100, stream=True, extra_body={"min_tokens": 100}) as stream:
        next(stream)
    worker.gate.release(100)
    assert worker.aborted.get(timeout=PATIENCE) == []  # no other request has come to carry the abort
    assert worker.sampled < 20


def test_an_error_is_a_status_before_the_first_chunk_and_an_event_after_it(gated):
    client, worker, _ = gated
    with pytest.raises(openai.BadRequestError, match="room for"):
        ask(client, max_tokens=500, stream=True)
    worker.gate = threading.Semaphore(1)
    stream = ask(client, max_tokens=9, stream=True)
    next(stream)
    worker.error = OSError("the device hiccuped")
    worker.gate.release()
    with pytest.raises(openai.APIError, match="the engine failed"):
        next(stream)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_a_stream_outlasts_new_weights(gated, model, penalty):
    client, worker, generation = gated
    fields = {"max_tokens": 60, "frequency_penalty": penalty, "extra_body": {"min_tokens": 60}}
    expected = ask(client, **fields).choices[0].message.content
    advance, has_begun = worker.advance, threading.Event()

    def pausing_advance(*arguments):
        if not has_begun.is_set():  # the pause is queued while the engine's first call holds up the loop
            generation.loop.start(generation._replicas[0].pause())
            has_begun.set()
        return advance(*arguments)

    def sync():
        assert has_begun.wait(PATIENCE)
        publish(generation, model, version=1)

    worker.advance = pausing_advance
    (syncing := threading.Thread(target=sync)).start()
    chunks = list(ask(client, stream=True, **fields))
    syncing.join()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    # A penalty makes the reply start over, so nothing of it may have left.
    assert {chunk.system_fingerprint for chunk in chunks} == {"step_1" if penalty else "step_0"}


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_holds_no_streamed_token_back(tiny_model, model):
    class Stepwise(EngineWorker):
        def advance(self, requests, abandoned, seconds):
            return super().advance(requests, abandoned, 0)

    with (
        engines("vllm", tiny_model(), background=True, in_process=True, kind=Stepwise) as rig,
        served(rig.generation) as url,
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        publish(rig.generation, model)
        pieces = [chunk.choices[0].delta.content for chunk in ask(client, max_tokens=12, stream=True)]
    assert pieces == [TOKENIZER.decode([token]) for token in greedy_reply(model, TOKENIZER, CHAT, 12)]


class Reciter:
    """A model that says what it is told to, a byte at a time, behind the real worker and service."""

    def __init__(self, generation, engine, template):
        self.template, self._engine, self._loop = template, engine, generation.loop
        self.end = template.tokenizer.eos_token_id
        generation._decode = template.decode
        self.service = service_of(generation, template, 10**4, Sampling(999, stop_tokens={self.end}), 10**3)

    def say(self, text):
        self._engine.script = [*self.template.encode([text])[0], self.end]

    def both(self, text, kind=ChatBody, **fields):
        """Return the choice without a stream, and those of the chunks."""
        body = kind(model="m", **({"messages": CHAT} if kind is ChatBody else {"prompt": "a"}), **fields)

        async def chunks():
            return [chunk["choices"][0] async for chunk in self.service.stream(body)]

        self.say(text)
        pieces = self._loop.run(chunks())
        self.say(text)
        return self._loop.run(self.service.reply(body))["choices"][0], pieces


@pytest.fixture(scope="module")
def reciter(tiny_model, model):
    engine = RecitingEngine()
    with engines("builtin", tiny_model(), background=True, kind=partial(RecitingWorker, engine=engine)) as rig:
        publish(rig.generation, model)
        yield lambda name: Reciter(rig.generation, engine, byte_template(name))


def joined(pieces, field):
    return "".join(piece["delta"].get(field, "") for piece in pieces)


def assert_adds_up(whole, pieces):
    message = whole["message"]
    assert joined(pieces, "content") == message["content"]
    assert joined(pieces, "reasoning_content") == message.get("reasoning_content", "")
    calls = [call for piece in pieces for call in piece["delta"].get("tool_calls", ())]
    assert calls == [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
MUSE_CLOSER = "<|eom|><|start|>assistant to=user<|message|>"
WITH_TOOLS = {"tools": TOOLS}
# The template, the model's words and the request; the reasoning, the content before the last chunk, and that in it.
CASES = {
    "characters of several bytes": ("qwen2_5", "é日😀!", {}, "", "é日😀!", ""),
    "cut off within a character": ("qwen2_5", "a😀", {"max_tokens": 3}, "", "a", "\ufffd"),
    "a stop string": ("qwen2_5", "a ST STO STOP b", {"stop": ["STOP"]}, "", "a ST STO ", ""),
    "a stop string of several bytes": ("qwen2_5", "a日日本b", {"stop": "日本"}, "", "a日", ""),
    "half a stop string at the end": ("qwen2_5", "a ST", {"stop": "STOP"}, "", "a ", "ST"),
    "a stop string that comes too early": ("qwen2_5", "a. b. c", {"stop": ".", "min_tokens": 3}, "", "a. b", ""),
    "reasoning": ("qwen3", "\n<think>\nIs 1 < 2?\n</think>\n\nYes.", {}, "Is 1 < 2?", "Yes.", ""),
    "reasoning that the prompt opens": ("qwen3_5_think", "Hm.\n</think>\n\nYes.", {}, "Hm.", "Yes.", ""),
    "reasoning that never ends": ("qwen3", "<think>\nHm. ", {}, "Hm.", "", ""),
    "a quoted mark": ("qwen3", "Say `</think>` at the very end.", {}, "", "Say `</think>` at the very end.", ""),
    "a quoted block": ("qwen3", 'As "<think>a</think>".', {}, "", 'As "', '<think>a</think>".'),
    "channels": ("gptoss", f"{HARMONY}final<|message|>Yes.", {}, "Hm.", "Yes.", ""),
    "marks that overlap": ("muse_spark", f"to=self<|message|>Hm.{MUSE_CLOSER}Yes.", {}, "Hm.", "Yes.", ""),
    "a call in a channel": ("gptoss", f"{HARMONY}commentary to=functions.f<|message|>{{}}", WITH_TOOLS, "Hm.", "", ""),
    "calls": ("qwen2_5", f"\nSure.\n{call('f', a=1)}\n{call('f')}", WITH_TOOLS, "", "Sure.", ""),
    "a call that is thought of": ("qwen3", f"<think>{call('f')}</think>No.", WITH_TOOLS, call("f"), "No.", ""),
    "a malformed call": ("qwen2_5", " So <tool_call>{", WITH_TOOLS, "", "So", " <tool_call>{"),
    "a bare call": ("llama3_1", '{"name": "f", "parameters": {}}', WITH_TOOLS, "", "", ""),
    "braces that are no call": ("llama3_1", "A set {1}.", WITH_TOOLS, "", "A set {1}.", ""),
    "a forced call": ("qwen2_5", "}}\n</tool_call>", WITH_TOOLS | {"tool_choice": "required"}, "", "", ""),
    "forced JSON": ("qwen2_5", 'a": 1}', {"response_format": {"type": "json_object"}}, "", '{"a": 1}', ""),
}


@pytest.mark.parametrize("case", CASES)
def test_text_leaves_as_soon_as_it_is_certain(reciter, case):
    name, words, fields, reasoning, early, late = CASES[case]
    whole, pieces = reciter(name).both(words, **fields)
    assert_adds_up(whole, pieces)
    assert joined(pieces[:-1], "reasoning_content") == reasoning
    assert (joined(pieces[:-1], "content"), joined(pieces[-1:], "content")) == (early, late)
    assert ("tool_calls" in whole["message"]) == (
        case in ("a call in a channel", "calls", "a bare call", "a forced call")
    )


def test_reasoning_that_runs_past_its_end_before_min_tokens_is_not_sent(reciter):
    model = reciter("qwen3_5_think")
    fields = WITH_TOOLS | {"tool_choice": "required", "min_tokens": 12, "return_token_ids": True}
    whole, pieces = model.both("a</think>lost<|im_end|></function>\n</tool_call>", **fields)
    assert_adds_up(whole, pieces)
    assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]
    assert "lost" not in model.template.decode(whole["token_ids"])


@pytest.mark.parametrize(
    ("words", "fields", "reasoning", "content"),
    [
        ("Hm.</think>Hi", {}, "", "Hm.</think>Hi"),
        ("<think>a</think>\nb</think>\n\nc</think>d", {}, "a", "b</think>\n\nc</think>d"),
        ("So <think>a STOP b", {"stop": "STOP"}, "", "So <think>a "),
        (f" Hm.</think>\n{call('f')}", WITH_TOOLS, "", "Hm.</think>\n"),
        ("<think>a</think><think>b</think>c", {}, "a\nb", "c"),
    ],
)
def test_no_text_is_sent_twice_after_a_late_mark(reciter, words, fields, reasoning, content):
    whole, pieces = reciter("qwen3").both(words, **fields)
    assert (joined(pieces, "reasoning_content"), joined(pieces, "content")) == (reasoning, content)
    assert ("tool_calls" in pieces[-1]["delta"]) == ("tool_calls" in whole["message"]) == ("tools" in fields)


def test_a_text_completion_streams_without_its_special_tokens_and_its_stop_string(reciter):
    whole, pieces = reciter("qwen2_5").both("é<|im_start|>aab", TextBody, stop="ab", logprobs=0)
    assert "".join(piece["text"] for piece in pieces[:-1]) == whole["text"] == "éa"
    assert [token for piece in pieces for token in piece["logprobs"]["tokens"]] == whole["logprobs"]["tokens"]


FRAGMENTS = [
    "a",
    " ",
    "\n",
    "é",
    "😀",
    "<",
    "</",
    "<|",
    "`",
    '"',
    "{",
    "[",
    "ST",
    "STOP",
    "</thi",
    "<tool_",
    " `<think>` ",
]
FRAMES = {  # around the reasoning, and a call
    "qwen3": ("<think>", "</think>", call("f", a=1)),
    "qwen3_5_think": ("", "</think>", "<tool_call>\n<function=f>\n</function>\n</tool_call>"),
    "llama3_1": ("<think>", "</think>", '{"name": "f", "parameters": {}}'),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}",
    ),
}


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FRAMES)
def test_any_reply_adds_up(reciter, name, count):
    opener, closer, written_call = FRAMES[name]
    model, chance = reciter(name), random.Random(count)

    def words(*more):
        return "".join(chance.choices([*FRAGMENTS, *more], k=chance.randrange(6)))

    for _ in range(count):
        reasoning = f"{opener}{words(written_call[:12])}.{closer}" if chance.random() < 0.7 else ""
        text = reasoning + words(written_call, written_call, written_call[:-3])
        fields = {"max_tokens": chance.randrange(1, 200), "stop": ["STOP", "\n\n"], "tools": TOOLS}
        fields = {key: value for key, value in fields.items() if chance.random() < 0.6}
        print(repr(text), fields)
        assert_adds_up(*model.both(text, **fields))


def test_the_responses_api_streams_reasoning_text_and_calls(reciter):
    model = reciter("qwen3")
    words = f"<think>\nHm.\n</think>\n\nSo é.\n{call('f', a=1)}"
    fields = {"model": "m", "input": "Go.", "tools": [{"type": "function", "name": "f"}]}
    with listening(model.service) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        model.say(words)
        whole = client.responses.create(**fields)
        model.say(words)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
            final = stream.get_final_response()

    def deltas(kind):
        return [event.delta for event in events if event.type == f"response.{kind}.delta"]

    def without_ids(response):
        return [item.model_dump(exclude={"id", "parsed_arguments"}, exclude_none=True) for item in response.output]

    assert (deltas("reasoning_text"), deltas("output_text")) == (["H", "m", "."], ["S", "o", " é", "."])
    assert deltas("function_call_arguments") == ['{"a": 1}']
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (without_ids(final), final.usage) == (without_ids(whole), whole.usage)


def test_every_event_of_a_response_that_is_cut_off_fits_openai_s_types(reciter):
    model = reciter("qwen3")
    fields = {"model": "m", "input": "Go.", "max_output_tokens": 20, "temperature": 0.5, "background": False}
    with listening(model.service) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        model.say("<think>a</think>bcdefg")
        whole = client.responses.create(**fields)
        model.say("<think>a</think>bcdefg")
        events = list(client.responses.create(**fields, stream=True))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert (events[-1].type, events[-2].item.status) == ("response.incomplete", "incomplete")
    for response in (whole, events[-1].response):
        assert (response.output_text, response.output[-1].status) == ("bcde", "incomplete")
        assert (response.temperature, response.max_output_tokens) == (0.5, 20)


def test_a_response_s_stream_ends_with_an_error_event(gated):
    client, worker, _ = gated
    worker.gate = threading.Semaphore(1)
    with client.responses.with_streaming_response.create(model="m", input="1+1?", temperature=0, stream=True) as raw:
        lines = raw.iter_lines()
        next(lines)
        worker.error = OSError("the device hiccuped")
        worker.gate.release()
        *_, name, data = filter(None, lines)
    event = openai.types.responses.ResponseErrorEvent.model_validate_json(data.removeprefix("data: "))
    assert name == "event: error" and "the engine failed" in event.message == event.error["message"]


def sentencepiece():
    """Llama 2's way: a space belongs to the next word, and a rare character is a run of byte tokens."""
    pieces = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in "é😀\n".encode())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def wordpiece():
    """BERT's way: decoding removes the space before punctuation."""
    pieces = ["[UNK]", "a", "##b", ".", "'", "s", "n", "##'t", "word"]
    backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece(cleanup=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True)


@pytest.mark.parametrize("special_tokens", [True, False])
@pytest.mark.parametrize("make", [sentencepiece, wordpiece, lambda: byte_template().tokenizer])
def test_decoding_by_steps_gives_a_start_of_what_the_tokenizer_gives_in_the_end(make, special_tokens):
    tokenizer, chance = make(), random.Random(0)
    template = Template(tokenizer)
    given = written = 0
    for _ in range(30):
        tokens = chance.choices(range(len(tokenizer)), k=12)
        decoder = IncrementalDecoder(template, special_tokens=special_tokens)
        texts = [tokenizer.decode(tokens[:end], skip_special_tokens=not special_tokens) for end in range(1, 13)]
        for index, text in enumerate(texts):
            certain = decoder.text(tokens[: index + 1])
            assert all(later.startswith(certain) for later in texts[index:]), (tokens, index)
            given += len(certain)
            written += len(text)
    assert given > written / 3
