"""The endpoint on a test's engines, and engines whose pace or words a test decides."""

import asyncio
import os
import time
from contextlib import contextmanager
from functools import partial

import torch

from nemo_rl.config.data import DataConfig
from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.template import Template
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from nemo_rl.models.generation.interface import Progress, Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.rollouts.endpoint import server
from nemo_rl.rollouts.endpoint.service import CompletionService, RequestSession
from nemo_rl.rollouts.episode_builder import RolloutContext
from tests.support.models import EOS, PIECES, VOCAB, tiny_tokenizer


def service_of(generation, template, length, sampling, vocabulary=VOCAB):
    renderer = PromptRenderer(template, length, DataConfig())
    stage = RolloutContext(generation, renderer, ReplyReader(template), length, vocabulary)
    return CompletionService(stage, "m", partial(RequestSession, stage, sampling, asyncio.Semaphore(2)))


@contextmanager
def listening(service, key=None, max_open=None):
    admit = server.authenticator(service, key)
    loop = service.stage.generation.loop
    with server.listen(EndpointConfig(port=0)) as listener, server.serving(listener, loop, admit, max_open):
        yield server.url_of(listener)


def served(generation, key=None, max_open=None, template=None, length=64):
    sampling = Sampling(6, 0.7, stop_tokens=frozenset({EOS}))
    return listening(service_of(generation, template or Template(tiny_tokenizer()), length, sampling), key, max_open)


def greedy_reply(model, tokenizer, messages, limit):
    """What transformers answers, as tokens."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)[0, len(prompt) :].tolist()


class RecitingEngine:
    """Gives each request the next of `script`'s tokens, one in each step."""

    def __init__(self):
        self.script, self._requests = [], {}

    def add(self, request):
        self._requests[request.id] = request.sampling, []

    def abort(self, ids):
        self._requests = {key: value for key, value in self._requests.items() if key not in ids}

    def step(self):
        progress = {}
        for key, (sampling, said) in self._requests.items():
            said.append(token := self.script.pop(0))
            has_ended = token in sampling.stop_tokens or len(said) == sampling.max_new_tokens
            progress[key] = Progress([token], [-1 / len(said)], has_ended)
        self.abort({key for key, own in progress.items() if own.finished})
        return progress


class RecitingWorker(EngineWorker):
    def __init__(self, slot, spec, engine):
        super().__init__(slot, spec)
        self._real, self._reciting = self._engine, engine

    def advance(self, *arguments):
        self._engine = self._reciting
        try:
            return super().advance(*arguments)
        finally:
            self._engine = self._real


class StallingEngine(BuiltinEngine):
    """The real engine. It never gets past three tokens after a message that ends in `+`, and dies at one in `=`."""

    def __init__(self, spec, slot):
        super().__init__(spec, slot)
        self._stalling = {}

    def add(self, request):
        last_character = request.tokens[-3]
        if last_character == PIECES.index("="):
            os._exit(1)
        if last_character == PIECES.index("+"):
            self._stalling[request.id] = 3
        super().add(request)

    def abort(self, ids):
        self._stalling = {key: left for key, left in self._stalling.items() if key not in ids}
        super().abort(ids)

    def step(self):
        if 0 in self._stalling.values():
            time.sleep(0.005)
            return {}
        self._stalling = {key: left - 1 for key, left in self._stalling.items()}
        return super().step()
