"""An adapter reaches every engine and trainer whole: to bf16's noise even when it is tiny, and exactly in fp32."""

import os
from contextlib import ExitStack
from statistics import fmean
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

from nemo_rl.batch import Batch, Sample
from nemo_rl.config.policy import LoraConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.errors import UserError
from nemo_rl.models.generation.adapter import round_stochastically
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from tests.support.adapters import (
    ALPHA,
    RANK,
    factors_of,
    logprobs_of,
    merged_in_bf16,
    scaled_to,
    share_of_effect,
    trained_adapter,
)
from tests.support.engines import CPU, GPU, PROMPTS, SAMPLING, assert_plain, engines, generate, publish
from tests.support.models import VOCAB, load_plain, save_tiny_model
from tests.support.policies import (
    FULL_LOSS,
    Site,
    layout_of,
    make_policy,
    make_samples,
    start_workers,
    with_saved_weights,
)
from tests.support.servers import KEYS, running

vllm, sglang, gpu, slow = pytest.mark.vllm, pytest.mark.sglang, pytest.mark.gpu, pytest.mark.slow
megatron = pytest.mark.megatron
LORA = LoraConfig(rank=RANK, alpha=ALPHA)
LESSON = [[0, 2, *range(8, 40, 3)] * 3] * 8
QUESTIONS = [[0, 2, 6 + index, 3] for index in range(48)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with biases whose weights, as those of published ones, are in bf16."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), "qwen2", distinct=True, hidden_size=256, head_dim=64)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(folder):
    return load_plain(folder)


@pytest.fixture(scope="module")
def tiny(base):
    """An adapter whose changes are a tenth of bf16's step."""
    return scaled_to(trained_adapter(base, LESSON), 0.1)


@pytest.fixture(scope="module")
def both_ways(base, tiny):
    """That adapter and its opposite. On so small a model, bf16's own error resembles the effect enough to add up to
    0.08 to a slope, even with no adapter. It adds to one of these slopes what it takes from the other."""
    return tiny, scaled_to(trained_adapter(base, LESSON), -0.1)


def share_in_samples(generation, base, adapted):
    completions = generate(generation, QUESTIONS, Sampling(24))
    logprobs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    return share_of_effect(logprobs, base, adapted, QUESTIONS, [completion.tokens for completion in completions])


def random_responses():
    return torch.randint(VOCAB, (len(QUESTIONS), 48), generator=torch.Generator().manual_seed(0)).tolist()


def test_a_merge_would_lose_much_of_this_adapter(base, tiny):
    responses = random_responses()
    logprobs = logprobs_of(merged_in_bf16(tiny), QUESTIONS, responses)
    assert share_of_effect(logprobs, base, tiny, QUESTIONS, responses) < 0.8


@pytest.mark.parametrize(
    ("backend", "device", "where"),
    [
        ("builtin", CPU, "own"),
        pytest.param("vllm", CPU, "own", marks=vllm),
        pytest.param("sglang", CPU, "own", marks=[sglang, slow]),
        pytest.param("vllm", CPU, "url", marks=[vllm, slow]),
        pytest.param("sglang", CPU, "url", marks=[sglang, slow]),
        pytest.param("builtin", GPU, "own", marks=gpu),
        pytest.param("vllm", GPU, "own", marks=[gpu, vllm]),
        pytest.param("sglang", GPU, "own", marks=[gpu, sglang]),
    ],
    ids=str,
)
def test_a_tiny_adapter_reaches_the_sampler_in_bf16(folder, base, both_ways, backend, device, where):
    with ExitStack() as stack:
        options = {"max_num_seqs": len(QUESTIONS), "recipe": Recipe(folder, lora=LORA)}
        if where == "url":
            stack.enter_context(patch.dict(os.environ, KEYS))
            options["urls"] = [stack.enter_context(running(backend, folder, dtype="bfloat16"))]
        generation, _ = stack.enter_context(engines(backend, folder, 1, device, "bf16", **options))
        publish(generation, base, 0, adapter=factors_of(scaled_to(trained_adapter(base, LESSON, seed=1), 10)))
        generate(generation, QUESTIONS, Sampling(2))
        generation.release()
        shares = []
        for version, adapter in enumerate(both_ways, 1):
            publish(generation, base, version, adapter=factors_of(adapter))
            shares.append(share_in_samples(generation, base, adapter))
        assert fmean(shares) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout_of("dtensor"), id="alone"),
        pytest.param(layout_of("dtensor", tp=2), id="dtensor tp2", marks=slow),
        pytest.param(layout_of("megatron", tp=2), id="megatron tp2", marks=[megatron, slow]),
    ],
)
def test_a_stage_that_starts_from_a_tiny_adapter_has_it_in_bf16(base, both_ways, tmp_path, layout, rank):
    responses = random_responses()
    pairs = zip(QUESTIONS, responses, strict=True)
    batch = Batch.from_samples([Sample(q + r, [False] * len(q) + [True] * len(r)) for q, r in pairs])
    trained, sampled = [], []
    for number, adapter in enumerate(both_ways):
        adapter.save_pretrained(tmp_path / str(number))
        recipe = Recipe(str(tmp_path / str(number)), lora=LoraConfig(rank=rank))
        spec = ModelSpec(recipe, "bf16", optimizer=OptimizerSpec(), layout=layout)
        with start_workers(layout.sizes.per_replica, layout.backend) as workers:
            policy = Policy(workers, "policy", spec, Budget(2048), Colocation())
            logprobs = policy.forward(batch, "logprobs")["logprobs"]
            assert torch.equal(policy.forward(batch, "logprobs", adapted=False)["logprobs"], logprobs)
            trained.append(share_of_effect(logprobs[batch["trained"]], base, adapter, QUESTIONS, responses))
            if len(workers) == 1:
                with engines("builtin", None, precision="bf16", recipe=recipe, max_num_seqs=48) as (generation, _):
                    WeightSync(policy, generation, 1 << 18).publish(0)
                    sampled.append(share_in_samples(generation, base, adapter))
    assert fmean(trained) == pytest.approx(1, abs=0.05)
    assert not sampled or fmean(sampled) == pytest.approx(1, abs=0.05)


def case(backend, family, options=None, lora=LORA, *, native=True, tokens=(), trainer="dtensor", marks=(slow,)):
    options = options or {}
    marks = [*marks, *(getattr(pytest.mark, part) for part in (backend, trainer) if part not in ("builtin", "dtensor"))]
    targets = "" if lora is LORA else lora.target_modules if lora.rank else "full"
    name = " ".join(map(str, filter(None, [backend, family, *options, targets, tokens, trainer])))
    return pytest.param(backend, family, options, lora, native, tokens, trainer, id=name, marks=marks)


SOME = LoraConfig(rank=3, target_modules="layers.1.*.v_proj,layers.0.*.up_proj")
FULL, TP2, PP2 = LoraConfig(), {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    ("backend", "family", "options", "lora", "native", "tokens", "trainer"),
    [
        case("builtin", "gpt2"),
        case("builtin", "qwen2", lora=FULL, trainer="megatron"),
        case("builtin", "qwen3_next"),
        *(
            each
            for backend in ("vllm", "sglang")
            for each in [
                case(backend, "llama", PP2, trainer="megatron"),
                case(backend, "qwen2", TP2, native=backend == "vllm"),
                case(backend, "mistral", lora=SOME, tokens=(8,)),
                case(backend, "qwen3", lora=FULL),
                case(backend, "qwen3_moe", native=False),  # only its attention is
                case(backend, "gpt2", native=False),
            ]
        ),
    ],
)
def test_in_fp32_an_engine_samples_from_a_trained_adapter_on_a_frozen_one(
    tiny_model, tmp_path, backend, family, options, lora, native, tokens, trainer
):
    # On a CPU with several ranks, SGLang's Qwen2 takes the usual head size whatever the config says.
    plain = tiny_model(family, distinct=True, **{"head_dim": 16} if family == "qwen2" else {})
    targets = ["q_proj", "o_proj"] if family in ("qwen3_moe", "qwen3_next") else "all-linear"
    earlier = scaled_to(trained_adapter(load_plain(plain), LESSON, r=2, target_modules=targets), 20)
    earlier.save_pretrained(tmp_path / "earlier")
    recipe = Recipe(str(tmp_path / "earlier"), lora=lora, unlearned_tokens=tokens)
    layout = layout_of(trainer, tp=1 if family == "gpt2" else 2)
    with engines(backend, None, 2 if options else 1, trainers=True, recipe=recipe, **options) as rig:
        policy = make_policy(Site(rig.trainers(trainer), layout), recipe, optimizer=OptimizerSpec())
        sync = WeightSync(policy, rig.generation, 1 << 16)
        sync.publish(0)
        assert_plain(earlier, PROMPTS, generate(rig.generation, PROMPTS, SAMPLING))
        if not (backend == "sglang" and torch.cpu.get_capabilities().get("amx_bf16")):
            assert rig.generation.needs_base == (not native or not lora.rank or bool(tokens))
        policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 1e-2)
        sync.publish(1)
        completions = generate(rig.generation, PROMPTS, SAMPLING)
        policy.save(tmp_path / "policy")
    recipe.config().save_pretrained(tmp_path / "policy" / "huggingface")
    with pytest.raises(AssertionError):
        assert_plain(earlier, PROMPTS, completions)
    assert_plain(with_saved_weights(load_plain(plain), tmp_path / "policy"), PROMPTS, completions)


@pytest.mark.parametrize(
    ("option", "adapter"),
    [
        ("layer_replication", peft.LoraConfig(layer_replication=[(0, 2), (1, 2)])),
        ("num_virtual_tokens", peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")),
    ],
    ids=["layers", "tokens"],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(tiny_model, tmp_path, option, adapter):
    peft.get_peft_model(load_plain(tiny_model()), adapter).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"policy\.model_name: the adapter in .* has {option}"):
        Recipe(str(tmp_path)).config()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_keeps_the_mean_and_goes_to_a_neighbour(dtype):
    step = torch.finfo(dtype).eps
    for exact, neighbours in [(1 + step / 10, {1, 1 + step}), (-1 + step / 10, {-1, -1 + step / 2}), (0.0, {0})]:
        rounded = round_stochastically(torch.full((100_000,), exact), dtype, seed=0).double()
        assert set(rounded.tolist()) == neighbours
        assert float(rounded.mean()) == pytest.approx(exact, abs=step / 200)
