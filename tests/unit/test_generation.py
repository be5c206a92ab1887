"""The client between rollouts and engines: routing, the cap, interruptions and retries."""

import asyncio
from array import array
from dataclasses import replace
from functools import partial

import pytest

from nemo_rl import RunError
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.worker_group import LocalWorker, WorkerGroup
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Progress, Request, Sampling
from nemo_rl.models.generation.remote import sglang_requests
from nemo_rl.models.generation.replica import seconds_per_call
from nemo_rl.models.generation.report import Report
from nemo_rl.models.generation.response import Response
from nemo_rl.models.recipe import Recipe
from tests.support.engines import CPU, PROMPTS, SAMPLING, TOKENIZER, assert_plain, engines, generate, publish
from tests.support.models import load_plain
from tests.support.workers import FlakyEngineWorker, WatchedEngineWorker


def test_a_group_stays_on_the_replica_that_had_least_to_do(tiny_model):
    spec = EngineSpec("builtin", Recipe(tiny_model()), "fp32", 128, GenerationConfig(max_requests_in_flight=2))
    slots = [Slot(0, 1, CPU, replica=index) for index in range(2)]
    workers = [WatchedEngineWorker(slot, spec) for slot in slots]
    groups = [10] * 5 + [11, 11, 12, 10, 13, 14]

    async def everything():
        await asyncio.gather(*(generation.generate([g], Sampling(3), i, g) for i, g in enumerate(groups)))

    with EventLoop() as loop:
        group = WorkerGroup(list(map(LocalWorker, workers)), slots)
        generation = Generation(group, spec, TOKENIZER.decode, Colocation(), loop)
        publish(generation, load_plain(tiny_model()))
        loop.run(everything())
    assert [[r.tokens[0] for r in worker.requests] for worker in workers] == [[10] * 6, [11, 11, 12, 13, 14]]
    assert [worker.most_open for worker in workers] == [2, 2]


def test_an_engine_s_error_is_retried_and_counted_and_a_lasting_one_stops_the_run(tiny_model):
    def run(last_failure):
        with engines("builtin", tiny_model(), kind=partial(FlakyEngineWorker, last_failure=last_failure)) as rig:
            publish(rig.generation, load_plain(tiny_model()))
            completions = generate(rig.generation, PROMPTS, replace(SAMPLING, max_new_tokens=40))
        return [c.tokens for c in completions], sum(c.retries for c in completions)

    (unbroken, none), (retried, some) = run(0), run(3)
    assert retried == unbroken
    assert none == 0 < some
    with pytest.raises(RunError, match="failed 3 times in a row: the device hiccuped"):
        run(99)


def response_after(pieces, **options):
    """A response to which the engine has given these pieces of text, one at a time."""
    loop = asyncio.new_event_loop()
    response = Response(array("i", [5]), Sampling(20, **options), 7, TOKENIZER.decode, loop.create_future())
    loop.close()
    for piece in pieces:
        tokens = TOKENIZER.encode(piece, add_special_tokens=False)
        report = Report()
        report.add(Progress(tokens, [0.0] * len(tokens), False))
        response.extend(report, 0)
    return response


@pytest.mark.parametrize(
    ("pieces", "options", "text"),
    [
        (["12x", "yz34"], {"stop_strings": ("xyz",)}, "12xyz"),
        (["1xy2z"], {"stop_strings": ("z", "y")}, "1xy"),
        (["1ab2"], {"stop_strings": ("1a",)}, "1ab"),  # "ab" is one token
        (["x1", "2x3"], {"stop_strings": ("x",), "min_new_tokens": 1}, "x12x"),
        (["1<user>2"], {"stop_strings": ("<user>",)}, "1<user>"),
    ],
)
def test_stop_strings(pieces, options, text):
    assert TOKENIZER.decode(list(response_after(pieces, **options).result.result().tokens)) == text


def test_the_rest_of_a_response_has_the_rest_of_its_limits_and_new_random_numbers():
    request = response_after(["123"], min_new_tokens=5).request(0)
    assert (len(request.tokens), request.sampling.max_new_tokens, request.sampling.min_new_tokens) == (4, 17, 2)
    assert request.seed != 7


def test_a_penalised_response_starts_over_and_an_expendable_one_gives_up():
    response = response_after(["123"], frequency_penalty=1)  # which no engine applies to a prompt
    for _ in range(5):
        response.interrupt()
    assert (list(response.request(0).tokens), response.request(0).seed, response.result.done()) == ([5], 7, False)
    response.expendable = True
    response.interrupt()
    assert isinstance(response.result.exception(), RunError)


def test_a_worker_holds_tokens_back_unless_the_driver_looks_for_stop_strings(tiny_model):
    prompt = array("i", PROMPTS[0])
    samplings = [Sampling(40), Sampling(40, stop_strings=("xyz",)), Sampling(20), Sampling(40)]
    with engines("builtin", tiny_model()) as (generation, _):
        model = publish(generation, load_plain(tiny_model()))
        requests = [Request(key, prompt, sampling, seed=key) for key, sampling in enumerate(samplings)]
        (first,) = generation.workers.call("advance", requests, set(), 0.1)
        (second,) = generation.workers.call("advance", [], {3}, 0.1)
        (rest,) = generation.workers.call("interrupt")
        assert generation.workers.call("interrupt") == [{}]

    def lengths(reports):
        return {key: len(report.tokens) for key, report in reports.items()}

    assert (lengths(first), lengths(second), lengths(rest)) == ({1: 16}, {1: 4, 2: 20}, {0: 20, 1: 0})
    assert_plain(model, PROMPTS[:1] * 2, [second[2], rest[0]], temperature=1.0)


def test_the_driver_gets_no_more_calls_a_second_in_a_larger_cluster():
    assert seconds_per_call(1) == seconds_per_call(8)
    assert 256 / seconds_per_call(256) == pytest.approx(4096 / seconds_per_call(4096))


def test_an_expendable_request_that_breaks_the_engine_fails_alone(tiny_model):
    async def both():
        own = [generation.generate(prompt, SAMPLING, 0, 0) for prompt in PROMPTS]
        bad = [generation.generate([10**6], SAMPLING, 0, 0, expendable=True) for _ in range(4)]
        return await asyncio.gather(
            *(call for pair in zip(own, bad, strict=True) for call in pair), return_exceptions=True
        )

    with engines("builtin", tiny_model(), max_requests_in_flight=2) as (generation, _):
        model = publish(generation, load_plain(tiny_model()))
        results = generation.loop.run(both())
    assert_plain(model, PROMPTS, results[::2])
    assert all(isinstance(result, RunError) for result in results[1::2])


@pytest.mark.parametrize(("options", "is_sent"), [({"traced": True}, False), ({"traced": True, "top_p": 0.9}, True)])
def test_sglang_gets_the_slow_logits_processor_only_if_it_changes_the_sampling(options, is_sent):
    request = Request(id=0, tokens=array("i", [5]), sampling=Sampling(4, **options), seed=0)
    assert ("custom_logit_processor" in sglang_requests._body(request, [])) == is_sent
