"""Driving an `Engine` in this process, with no worker or client around it."""

import itertools

from nemo_rl.models.generation.interface import Progress, Request

_IDS = itertools.count()


def give(engine, model, version=0, device="cpu"):
    weights = [(name, weight.detach().to(device)) for name, weight in model.named_parameters()]
    engine.begin_load()
    for start in range(0, len(weights), 7):
        engine.load(dict(weights[start : start + 7]))
    engine.finish_load(version)
    return model


def finish(engine, prompts, sampling):
    """The whole response to each prompt, whose seed is its place."""
    responses = {}
    for seed, prompt in enumerate(prompts):
        responses[key := next(_IDS)] = Progress([], [], False)
        engine.add(Request(key, tuple(prompt), sampling, seed))
    while not all(response.finished for response in responses.values()):
        for key, new in engine.step().items():
            if old := responses.get(key):
                responses[key] = Progress(old.tokens + new.tokens, old.logprobs + new.logprobs, new.finished)
    return list(responses.values())
