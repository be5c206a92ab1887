"""`nemo-rl chat` and `nemo-rl serve`, against transformers' greedy replies."""

import base64
import fcntl
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import termios
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest
import transformers

from nemo_rl import export, train
from nemo_rl.cli import main
from nemo_rl.config.serving import load_serving_config
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from tests.support import engines, serving
from tests.support.manual import BLOCKS
from tests.support.models import TEMPLATE, load_plain
from tests.support.runs import say, start_command
from tests.support.serving import greedy_reply

ON_CPU = ["policy.precision=fp32", "cluster.gpus_per_node=0"]
GREEDY = [*ON_CPU, "generation.temperature=0", "generation.max_new_tokens=8"]
STALLING = f"generation.backend={serving.__file__}:StallingEngine"
PATIENCE = 300  # seconds, after which a test that would hang fails


@pytest.fixture(scope="module")
def folder(tiny_model):
    """Larger weights than usual make a reply depend on all of its chat."""
    return tiny_model(initializer_range=0.3, tie_word_embeddings=False)


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    yield
    assert list(Path().iterdir()) == []


def replies(folder, *questions, before=(), limit=8):
    """Return what transformers answers in one chat. Each answer goes back as its own tokens."""
    model, tokenizer = load_plain(folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages, answers = list(before), []
    for question in questions:
        messages.append(say("user", question))
        tokens = [token for token in greedy_reply(model, tokenizer, messages, limit) if token != tokenizer.eos_token_id]
        answers.append(tokenizer.decode(tokens))
        assert tokenizer.encode(answers[-1], add_special_tokens=False) == tokens
        messages.append(say("assistant", answers[-1]))
    return answers


def shown(text):
    return text.replace("\x1b", "\\x1b")


@pytest.fixture
def chat(monkeypatch, capsys):
    """A function that pipes text into `nemo-rl chat`, and returns its status, its answers and its other output."""

    def chat(typed, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(typed)), encoding="utf-8"))
        status = main(["chat", *map(str, arguments)])
        output, errors = capsys.readouterr()
        return status, output.splitlines(), errors

    return chat


def test_piped_lines_are_one_chat_until_it_is_reset(chat, folder):
    system = [say("system", "be brief")]
    first, second = replies(folder, "1 + 1?", "and 2?", before=system)
    _, instead = replies(folder, "1 + 1?", "or 3?", before=system)
    (alone,) = replies(folder, "and 2?", before=system)
    assert len({first, second, instead, alone, *replies(folder, "1 + 1?")}) == 5
    typed = "\ufeff1 + 1?\r\n\nand 2?\n/undo\nor 3?\n/reset\nand 2?\n/quit\nunread\n"
    status, answers, errors = chat(typed, folder, *GREEDY, "--system", "be brief")
    assert (status, answers) == (0, list(map(shown, [first, second, instead, alone])))
    assert "cut off at generation.max_new_tokens" in errors and "no effect" not in errors


def test_a_later_turn_computes_only_what_is_new(chat, folder, monkeypatch):
    computed, build = [], BuiltinEngine.__init__

    def build_and_watch(engine, *arguments):
        build(engine, *arguments)
        embeddings = engine._model.get_input_embeddings()
        embeddings.register_forward_hook(lambda module, inputs, output: computed.append(inputs[0].numel()))

    monkeypatch.setattr(BuiltinEngine, "__init__", build_and_watch)
    assert chat(f"{'1' * 50}\n234\n", folder, *GREEDY, "generation.ignore_eos=true")[0] == 0
    # The first prompt, and then the reply's last token, the end of its turn and the second message.
    assert [count for count in computed if count > 4] == [50 + 4, 1 + 1 + 3 + 3]


def test_control_characters_are_shown_as_text_and_a_seed_repeats_a_chat(chat, folder):
    options = [*ON_CPU, "generation={temperature: 100, max_new_tokens: 100, ignore_eos: true}"]
    first, again, other = (chat("a\n/reset\na\n", folder, *options, f"seed={seed}")[1] for seed in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    assert "\\x1b" in "".join(first) and "\x1b" not in "".join(first)


@pytest.mark.parametrize("command", ["chat", "serve"])
def test_replies_are_sampled_by_default_unlike_an_evaluation_s(command):
    assert load_serving_config(command, "model").generation.temperature == 1


def test_a_full_context_is_named(chat, folder):
    options = [*ON_CPU, "policy.max_seq_len=20", "generation.ignore_eos=true"]
    status, answers, errors = chat("1\n2\n3\n", folder, *options)
    assert (status, len(answers)) == (2, 1)
    assert "The reply was cut off, because the context is full. It holds 20 tokens (policy.max_seq_len)." in errors
    assert "error: the context is full, so this message was not sent." in errors


@pytest.mark.parametrize("four_bits", [False, pytest.param(True, marks=pytest.mark.bitsandbytes)])
def test_a_run_answers_with_its_adapter_and_its_template(chat, folder, stage, tmp_path, four_bits):
    (tmp_path / "moody.jinja").write_text("{{ mood }}" + TEMPLATE)
    template = f"policy.chat_template={tmp_path}/moody.jinja", "policy.chat_template_kwargs.mood=glad"
    lora = f"policy.lora={{rank: 2, load_in_4bit: {four_bits}}}", "sft.learning_rate=0.02"
    config = stage("sft", f"policy.model_name={folder}", *template, *lora, "logger.report=false")
    checkpoint = train(config).checkpoint
    merged = export(checkpoint, tmp_path / "merged")
    assert transformers.AutoTokenizer.from_pretrained(merged).apply_chat_template([{}], tokenize=False)[:4] == "glad"
    (expected,) = replies(merged, "say 1?")
    assert [expected] != replies(folder, "say 1?")
    for name in (config.log_dir, checkpoint, export(checkpoint, tmp_path / "adapter", adapter=True)):
        assert chat("say 1?\n", name, *GREEDY)[:2] == (0, [shown(expected)])


def test_options_without_an_effect_are_named(chat, folder):
    unread = ["data.dataset_name=none.jsonl", "eval.env.reward=model:none", "logger.log_dir=here"]
    status, _, errors = chat("", folder, *GREEDY, *unread, "generation.endpoint.port=1", "policy.lora.rank=2")
    assert status == 0
    named = re.findall(r"notice: (\S+) has no effect", errors)
    assert named == ["data", "eval", "logger", "policy.lora", "generation.endpoint"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "generation.temperature=0"], "the model comes before any key=value"),
        (["chat", "MODEL", "policy.model_name=other"], "policy.model_name: the model is the command's first"),
        (["chat", "MODEL", "generation.temprature=0"], "did you mean generation.temperature"),
        (["chat", "./nowhere"], "nowhere"),
        (["serve", "MODEL", "generation.endpoint.host=0.0.0.0"], "so set api_key"),
        (["serve", "MODEL", "generation.endpoint.enabled=false"], "generation.endpoint.enabled: "),
        (["serve", "MODEL", "generation.endpoint.port=TAKEN"], "cannot listen at"),
    ],
)
def test_a_mistake_is_refused(folder, capsys, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main([word.replace("MODEL", folder).replace("TAKEN", port) for word in arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "message"), [("\udcff\n", "is not text"), ("/rest\n", "/rest is no command")])
def test_bad_piped_input_is_refused(chat, folder, typed, message):
    status, answers, errors = chat(typed, folder, *GREEDY)
    assert (status, answers) == (2, []) and message in errors


class Screen:
    """The far end of a pseudo-terminal."""

    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def until(self, text):
        """Wait for a text, and return what came before it."""
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


@contextmanager
def in_a_terminal(*arguments):
    def take_the_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored

    ours, theirs = os.openpty()
    command = [Path(sys.executable).with_name("nemo-rl"), *arguments]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    environment = os.environ | {"TERM": "dumb"}
    with subprocess.Popen(
        command, **streams, env=environment, start_new_session=True, preexec_fn=take_the_terminal
    ) as process:
        os.close(theirs)
        try:
            yield process, Screen(ours)
        finally:
            process.kill()
            os.close(ours)


def assert_has_no_ray(process):
    own = psutil.Process(process.pid)
    assert own.children() == [] and not any("/ray/" in part.path for part in own.memory_maps())


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_a_terminal_ctrl_c_stops_a_reply_and_the_chat_goes_on(folder, workers):
    (begun,) = replies(folder, "1 +", limit=3)
    (later,) = replies(folder, "go on", before=[say("user", "1 +"), say("assistant", begun)])
    assert [later] != replies(folder, "go on")
    with in_a_terminal("chat", folder, *GREEDY, STALLING, f"cluster.workers_per_node={workers}") as (process, screen):
        screen.until(">>> ")
        if workers == 1:
            assert_has_no_ray(process)
        screen.type("1 +\n")
        screen.until(f"1 +\r\n{shown(begun)}")  # the engine has stalled, so the reply is shown before its end
        screen.type("\x03")
        assert "The reply was stopped." in screen.until(">>> ")
        screen.type("1" * 60 + "\\\n")
        screen.until("... ")
        screen.type("1" * 60 + "\n")
        assert "the context is full" in screen.until(">>> ")
        screen.type("go on\n")
        assert screen.until(">>> ").splitlines()[1] == shown(later)
        screen.type("\x04")
        assert process.wait(PATIENCE) == 0


@contextmanager
def a_server(*arguments):
    with start_command("serve", *arguments, "generation.endpoint.port=0") as process:
        try:
            lines = []
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+/v1)", "".join(lines))):
                lines.append(process.stdout.readline())
                assert lines[-1], lines
            yield process, found[1]
        finally:
            process.terminate()


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_server_streams_and_ends_cleanly(folder, capsys, stop):
    with (
        a_server(folder, *GREEDY, STALLING, "generation.endpoint.api_key=none") as (process, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        assert_has_no_ray(process)
        assert [each.id for each in client.models.list()] == [folder, "policy"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        whole = client.chat.completions.create(model=folder, messages=[say("user", "1 + 1?")])
        assert [whole.choices[0].message.content] == replies(folder, "1 + 1?")

        (example,) = [block.text for block in BLOCKS if (block.page, block.language) == ("serving.md", "python")]
        exec(example.replace("http://127.0.0.1:8000/v1", url), {})
        assert [capsys.readouterr().out] == replies(folder, "What is 28 + 29?")

        def stalled():
            stream = client.chat.completions.create(model="policy", messages=[say("user", "1 +")], stream=True)
            assert ["".join(next(stream).choices[0].delta.content for _ in range(3))] == replies(folder, "1 +", limit=3)
            return stream

        stalled().close()
        with stalled() as stream:  # which would get no token if the first were still in the engine
            process.send_signal(stop)
            with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
                next(stream)
        assert (process.wait(PATIENCE), process.stdout.read()) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in engines.ON_CPU])
def test_the_other_engines_chat_and_stream(chat, folder, monkeypatch, backend):
    for name, value in engines.ON_CPU[backend].ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    options = json.dumps(engines.ON_CPU[backend].OPTIONS)
    arguments = [folder, *GREEDY, f"generation.backend={backend}", f"generation.{backend}_cfg={options}"]
    expected = replies(folder, "1 + 1?", "And 2?")
    status, answers, errors = chat("1 + 1?\nAnd 2?\n", *arguments)
    assert (status, answers) == (0, list(map(shown, expected))), errors
    with a_server(*arguments) as (_, url), openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        stream = client.chat.completions.create(model="policy", messages=[say("user", "1 + 1?")], stream=True)
        pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content]
    assert "".join(pieces) == expected[0]


@pytest.mark.slow
@pytest.mark.vision
def test_a_server_looks_at_an_image_as_transformers_does(tiny_vlm):
    from tests.support.vision import picture

    folder = tiny_vlm("idefics3")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    seen = []
    with (
        a_server(folder, *GREEDY) as (_, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        for image in (picture(0), picture(1)):
            asked = [say("user", [{"type": "image", "image": image}, {"type": "text", "text": "a?"}])]
            inputs = processor.apply_chat_template(
                asked, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            plain = model.generate(
                **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            expected = [logits[0].log_softmax(-1).max().item() for logits in plain.logits]

            file = io.BytesIO()
            image.save(file, "PNG")
            data = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts = [{"type": "image_url", "image_url": {"url": data}}, {"type": "text", "text": "a?"}]
            reply = client.chat.completions.create(model="policy", messages=[say("user", parts)], logprobs=True)
            seen.append([entry.logprob for entry in reply.choices[0].logprobs.content])
            assert seen[-1] == pytest.approx(expected, abs=1e-4)
            assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]

            parts = [{"type": "input_image", "image_url": data}, {"type": "input_text", "text": "a?"}]
            with client.responses.stream(model="policy", input=[say("user", parts)]) as events:
                texts = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(texts) == reply.choices[0].message.content
    assert seen[0] != pytest.approx(seen[1], abs=1e-4)


@pytest.mark.slow
def test_a_server_replaces_an_engine_that_has_died(folder):
    with (
        a_server(folder, *GREEDY, STALLING, "generation.cluster.workers_per_node=1") as (process, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        with pytest.raises(openai.InternalServerError, match="the engine failed"):
            client.chat.completions.create(model="policy", messages=[say("user", "1 =")])
        assert any("Replacing the engines" in line for line in process.stdout)
        reply = client.chat.completions.create(model="policy", messages=[say("user", "1 + 1?")])
        assert [reply.choices[0].message.content] == replies(folder, "1 + 1?")
        started = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert started and psutil.wait_procs(started, PATIENCE)[1] == []
