"""What an engine must report of its routes and cut-offs. A fork of `forked_vllm` can import these functions."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

import nemo_rl
from nemo_rl.models.experts.routing import RouteRecorder, use_routing
from nemo_rl.models.generation.builtin.sampler import sample
from nemo_rl.models.generation.interface import Request, Sampling
from nemo_rl.models.generation.report import Report
from nemo_rl.models.generation.trace import TraceBuilder
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.family_checks import OpenVllmWorker, plain_policy, updated

TRACED = Sampling(6, temperature=0.7, top_p=0.8, top_k=40, traced=True)


class SteppedWorker(OpenVllmWorker):
    def interrupted_after(self, steps, request):
        """Return all the progress of a request that is aborted after so many of the engine's steps."""
        self._engine.add(request)
        reports = [self._engine.step() for _ in range(steps)] + [self._engine.abort({request.id})]
        return [report[request.id] for report in reports if report]


def plain_with_routing(recipe):
    model = plain_policy(recipe)
    use_routing(model)
    return model


@torch.no_grad()
def assert_plain_trace(model, prompt, tokens, trace, sampling):
    recorder = RouteRecorder()
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]]), routing=recorder).logits[0, len(prompt) - 1 :]
    np.testing.assert_array_equal(np.sort(trace.routes) - 1, np.sort(recorder.routes().numpy()))
    kept = sample(logits, sampling, [0.5] * len(tokens), with_kept=True).kept
    assert trace.num_kept.tolist() == [len(each) for each in kept]
    np.testing.assert_array_equal(trace.kept_tokens, np.concatenate(kept))


def assert_traces_follow_updates(generation, model):
    """The second samples of each version start from the prefix cache, whose routes the next must not report."""
    for version in (1, 2):
        publish(generation, updated(model, version), version)
        for sampling in (TRACED, replace(TRACED, top_k=None)):
            for prompt, completion in zip(PROMPTS, generate(generation, PROMPTS, sampling), strict=True):
                assert not completion.retries
                assert_plain_trace(model, prompt, completion.tokens, completion.trace, sampling)


def check_traces(recipe):
    with engines("vllm", recipe.name, in_process=True, recipe=recipe, reports=True) as rig:
        assert_traces_follow_updates(rig.generation, plain_with_routing(recipe))


def _spoil_the_last_norm(worker):
    worker.get_model().model.norm.weight.data[3] += 1


def check_unusual_requests(recipe):
    """vLLM refuses a greedy request and one without a top-k as they are, and holds tokens back at an abort."""
    model = plain_with_routing(recipe)
    with engines("vllm", recipe.name, in_process=True, recipe=recipe, reports=True, kind=SteppedWorker) as rig:
        generation = rig.generation
        publish(generation, model)
        whole = generate(generation, PROMPTS, Sampling(4, temperature=0.7))
        assert_plain(model, PROMPTS, whole)
        assert all(each.trace.routes is None and each.trace.num_kept is None for each in whole)

        prompt = PROMPTS[0]
        tokens = generate(generation, [prompt], Sampling(4, temperature=0))[0].tokens
        assert model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == tokens

        opened = generate(generation, [prompt], replace(TRACED, first_token=(30.0, 16)))[0]
        assert opened.trace.num_kept[0] == 0 and opened.trace.num_kept[1:].all()

        request = Request(1000, tuple(prompt), replace(TRACED, max_new_tokens=30), seed=0)
        first, held_back = generation.workers.call("interrupted_after", 7, request)[0]
        report = Report()
        report.add(first)
        report.add(held_back)
        builder = TraceBuilder()
        builder.extend(0, report.num_kept, report.kept_tokens, report.routes)
        assert_plain_trace(model, prompt, report.tokens, builder.build(), TRACED)

        for expected in ([], ["model.norm.weight"]):
            generation.begin_weight_check()
            publish(generation, model)
            differences = generation.weight_differences()
            assert differences.names == expected and differences.num_compared > 10
            generation.workers.call("apply", _spoil_the_last_norm)


def train_in_this_process(overrides):
    """Return the metrics of a GRPO run that keeps vLLM in the driver's process, which spares starting Ray."""
    with patch("nemo_rl.runtime.plan.run_plan.needs_processes", return_value=False):
        return nemo_rl.train(nemo_rl.load_config("grpo", overrides=overrides)).metrics
