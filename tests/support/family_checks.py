"""What a family must do on an engine. These functions are here so that a fork of `forked_vllm` can import them."""

from unittest.mock import patch

import pytest
import torch

from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.errors import RunError
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.vllm.settings import generation_config_settings
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.huggingface import blank_model, has_towers, load_model_config, named_weights
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import initial_weights
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.models import plain_logprobs


class OpenVllmWorker(EngineWorker):
    def apply(self, function):
        """Call a function on vLLM's worker."""
        return self._engine._engine.collective_rpc(function)


@torch.no_grad()
def plain_policy(recipe):
    """The model that a trainer starts with, as plain transformers runs it."""
    model = blank_model(recipe.config(), torch.float32, "cpu")
    model.set_attn_implementation("eager")
    weights = initial_weights(recipe)
    for name, tensor in named_weights(model).items():
        tensor.copy_(weights[name].whole())
    return model


@torch.no_grad()
def updated(model, seed):
    """Change every parameter and every saved buffer."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in named_weights(model).values():
        tensor += 0.03 * torch.randn(tensor.shape, generator=generator)
    return model


def assert_follows_an_update(generation, model, version):
    """The second samples start from the prefix cache, which the next version must not use."""
    publish(generation, updated(model, version), version)
    for _ in range(2):
        completions = generate(generation, PROMPTS)
        assert not any(completion.retries for completion in completions)
        assert_plain(model, PROMPTS, completions)


def _lose_memory(worker):
    """Sleep on a GPU gives up the memory of the parameters and of the cache, and they wake with anything in it."""
    for parameter in worker.get_model().parameters():
        parameter.data.fill_(torch.nan)
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        caches = getattr(layer, "kv_cache", ())
        for cache in [caches] if torch.is_tensor(caches) else caches:
            cache.fill_(1000.0)


def check_updates(recipe):
    model = plain_policy(recipe)
    with engines("vllm", recipe.name, in_process=True, kind=OpenVllmWorker, recipe=recipe) as rig:
        assert_follows_an_update(rig.generation, model, 1)
        rig.generation.workers.call("apply", _lose_memory)
        assert_follows_an_update(rig.generation, model, 2)


def check_a_lost_tensor_is_named(folder, lost):
    """The trainer sends everything, but the tensor whose name ends in `lost` does not reach vLLM's loader."""
    as_in_files = EngineModel.as_in_files

    def without_it(self, weights):
        return {name: tensor for name, tensor in as_in_files(self, weights).items() if not name.endswith(lost)}

    with (
        engines("vllm", folder, in_process=True) as rig,
        patch.object(EngineModel, "as_in_files", without_it),
        pytest.raises(RunError, match=f"left vLLM without .*{lost}"),
    ):
        publish(rig.generation, plain_policy(Recipe(folder)))


def _fail_once(worker):
    def fail(*_):
        hook.remove()
        raise RuntimeError("a kernel failed")

    hook = worker.get_model().register_forward_pre_hook(fail)


def check_a_retry(folder):
    with engines("vllm", folder, in_process=True, kind=OpenVllmWorker) as rig:
        model = publish(rig.generation, plain_policy(Recipe(folder)))
        rig.generation.workers.call("apply", _fail_once)
        completions = generate(rig.generation, PROMPTS)
        assert completions[0].retries
        assert_plain(model, PROMPTS, completions)


def check_files(folder):
    """A plain vLLM reads the folder. Its loader refuses a tensor that it does not know, and a parameter left unset."""
    import vllm
    from vllm.model_executor.model_loader import get_model

    config = load_model_config(folder)
    arguments = {name: value for name, value in vllm_settings.OPTIONS.items() if name != "engine_kwargs"}
    arguments |= vllm_settings.OPTIONS["engine_kwargs"]
    arguments |= dict(model=folder, dtype="float32", max_model_len=128, max_num_seqs=4, skip_tokenizer_init=True)
    arguments["override_generation_config"] = generation_config_settings(config)
    llm = vllm.LLM(language_model_only=True, **arguments)
    sampling = vllm.SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True, detokenize=False, seed=0)
    (sample,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, sampling, use_tqdm=False)[0].outputs
    actual = [own[token].logprob for token, own in zip(sample.token_ids, sample.logprobs, strict=True)]
    expected = plain_logprobs(plain_policy(Recipe(folder)), PROMPTS[0], list(sample.token_ids))
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=1e-4)

    if has_towers(config):  # an engine with towers needs a processor, which a tiny checkpoint lacks
        whole = vllm.EngineArgs(**arguments).create_engine_config()
        with vllm.config.set_current_vllm_config(whole):
            names = [name for name, _ in get_model(vllm_config=whole).named_parameters()]
        assert any("vis" in name for name in names)
