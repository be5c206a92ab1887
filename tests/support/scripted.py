"""Episodes with a policy that says what a test tells it to, and loopback servers that do the same."""

import asyncio
import functools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nemo_rl.config.data import DataConfig
from nemo_rl.config.environment import EnvConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Task
from nemo_rl.data.template import Template
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.environments.catalog import Environments
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.rollouts.agent import hosting_agents
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.runner import EpisodeRunner

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>"]
OTHER_ENDS = [
    "<|END_OF_TURN_TOKEN|>",
    "<|END_RESPONSE|>",
    "<end_of_turn>",
    "<|end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
]


@functools.cache
def byte_template(name="qwen2_5"):
    """A real model's chat template, as TRL ships it, on a token for each byte."""
    backend = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL + OTHER_ENDS)
    source = files("nemo_rl.data") / "templates" if name == "chatml" else files("trl") / "chat_templates"
    ends = dict(bos_token=SPECIAL[-1], eos_token=SPECIAL[1], chat_template=(source / f"{name}.jinja").read_text())
    return Template(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends))


def call(tool, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def task(question="Go.", answer=None, **row):
    return Task([{"role": "user", "content": question}], answer, row, "rows", "rows.jsonl, line 1")


class Actor:
    """In the engines' place. Each group has its lines."""

    def __init__(self, template, loop):
        self.template, self.loop, self.lines, self.seen = template, loop, [], []
        self.end = template.tokenizer.eos_token_id if template.stop_token is None else template.stop_token

    async def generate(self, tokens, sampling, seed, home):
        self.seen.append(self.template.decode(tokens))
        await asyncio.sleep(0)
        line = next(self.lines[home[1]])
        said = self.template.encode([line])[0] + [self.end] * (not line.endswith(sampling.stop_strings))
        kept = said[: sampling.max_new_tokens]
        return Completion(kept, [-1.0] * len(kept), "stop" if kept == said else "length", [0] * len(kept))


class Theatre:
    def __init__(self, runner, actor, sampling):
        self.runner, self.actor, self.sampling = runner, actor, sampling

    def prepare(self, *tasks):
        return list(self.runner.environments.prepare(DiskList(tasks)))

    def play_all(self, tasks, scripts):
        self.actor.lines = list(map(iter, scripts))
        plays = [self.runner.play(own, self.sampling, "", i, 0) for i, own in enumerate(self.prepare(*tasks))]
        return self.actor.loop.run(gather_or_cancel(plays))

    def play(self, *lines, on=None):
        return self.play_all([on or task()], [lines])[0]

    def text(self, tokens):
        return self.actor.template.tokenizer.decode(list(map(int, tokens)))


@contextmanager
def theatre(template="qwen2_5", stop_strings=(), max_new_tokens=4000, rows=(), **options):
    """`rows` are prepared first, as a run's data are, since NeMo Gym starts only the servers that they need."""
    own = byte_template(template) if isinstance(template, str) else template
    with Environments.open(EnvConfig(**{"num_workers": 1} | options), "grpo.env") as environments, EventLoop() as loop:
        actor = Actor(own, loop)
        sampling = Sampling(max_new_tokens, stop_tokens={actor.end}, stop_strings=stop_strings)
        runner = EpisodeRunner(
            RolloutContext(actor, PromptRenderer(own, 10**4, DataConfig()), ReplyReader(own), 10**5, 300), environments
        )
        if rows:
            environments.prepare(DiskList(rows))
        if not environments.agent:
            yield Theatre(runner, actor, sampling)
            return
        with hosting_agents(runner, "m", sampling) as runner:
            yield Theatre(runner, actor, sampling)


def observations(episode):
    return [message["content"] for message in episode.earlier if message["role"] != "assistant"]


@contextmanager
def json_server(answer):
    """`answer` gets a request's path, body and headers, and returns JSON, or a status, headers and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_reply(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}
