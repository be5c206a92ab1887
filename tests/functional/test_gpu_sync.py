"""What only a GPU can show of placement and weight sync, and a check on the CPU of the calls that it takes."""

import re
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torch.distributed as dist

from nemo_rl import train
from nemo_rl.batch import Batch
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.channels import Broadcast
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot, keep_collectives_on_loopback
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.vllm.engine import VllmEngine
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from tests.support.engines import GPU, PROMPTS, TOKENIZER, assert_plain, generate
from tests.support.models import load_plain
from tests.support.policies import FULL_LOSS, make_samples, with_saved_weights
from tests.support.workers import GaugedEngineWorker, GaugedPolicyWorker

BACKENDS = ["builtin", pytest.param("vllm", marks=pytest.mark.vllm)]
MIB = 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("gpus", "rank"), [(1, 0), (1, 2), (2, 0)], ids=["cuda ipc", "cuda ipc with lora", "nccl"])
def test_roles_take_turns_and_the_engine_gets_what_was_trained(tiny_model, tmp_path, backend, gpus, rank):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"it takes {gpus} GPUs")
    folder = tiny_model(hidden_size=1024, intermediate_size=4096, num_hidden_layers=16, initializer_range=0.02)
    model, recipe = load_plain(folder), Recipe(folder, lora=LoraConfig(rank=rank))
    size, bucket = 4 * model.num_parameters(), 32 * MIB
    spec = EngineSpec(backend, recipe, "fp32", 128, GenerationConfig(vllm_cfg={"gpu_memory_utilization": 0.2}))
    trained = ModelSpec(recipe, "fp32", optimizer=OptimizerSpec(), offload=OffloadConfig(parameters=True))
    with open_clusters(*[ClusterShape(1, 1, GPU)] * gpus, needs_processes=True) as clusters, EventLoop() as loop:
        residencies = [Colocation() for _ in clusters]
        engines = clusters[-1].start("generation", GaugedEngineWorker, spec)
        generation = Generation(engines, spec, TOKENIZER.decode, residencies[-1], loop)
        trainers = clusters[0].start("policy", GaugedPolicyWorker)
        policy = Policy(trainers, "policy", trained, Budget(1000), residencies[0])
        sync = WeightSync(policy, generation, bucket)
        for version in range(2):
            policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 1e-4)
            policy.release()
            parked = trainers.call("gauge")[0].held
            sync.publish(version)
            assert parked < size / 4
            assert trainers.call("gauge")[0].peak - parked <= 2 * bucket
            completions = generate(generation, PROMPTS)
        awake = engines.call("gauge")[0].free
        generation.release()
        assert engines.call("gauge")[0].free - awake > 0.9 * size
        policy.save(tmp_path)
    recipe.config().save_pretrained(tmp_path / "huggingface")
    assert_plain(with_saved_weights(model, tmp_path), PROMPTS, completions)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_asynchronous_run_on_a_shared_gpu(toy, backend):
    options = ["cluster.gpus_per_node=1", f"generation.backend={backend}", "policy.offload.parameters=true"]
    rows = train(toy(*options, "grpo.max_staleness=2", "grpo.max_num_steps=5", "grpo.kl_coeff=0.1")).metrics[1:]
    assert rows[0]["train/logprob_error"] < 1e-4
    assert max(row["train/staleness_max"] for row in rows) in (1, 2)


@pytest.mark.gpu
def test_an_nccl_group_of_its_own_opens_and_broadcasts(tmp_path):
    keep_collectives_on_loopback()
    channel = Broadcast(Slot(0, 1, GPU, scratch=str(tmp_path)), rank=0, size=1, on_gpus=True, meeting=True)
    buffer = Bucket((Entry("x", (64,), torch.int64),)).allocate(GPU).fill_(7)
    channel.send(buffer)
    assert (channel._group.name(), buffer.tolist()) == ("nccl", [7] * 64)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_s_group_takes_what_gloo_s_does():
    for group in (dist.ProcessGroupNCCL, dist.ProcessGroupGloo):
        assert re.search(r"store: .*, rank: .*, size: .*, timeout: ", group.__init__.__doc__)


@pytest.mark.vllm
@pytest.mark.parametrize(("has_a_fixed_base", "later_level"), [(False, 2), (True, 1)], ids=["full", "lora"])
def test_sleeping_and_waking_fit_vllm_s_signatures_and_wake_the_cache_last(has_a_fixed_base, later_level):
    from vllm.v1.engine.llm_engine import LLMEngine

    engine, inner = VllmEngine.__new__(VllmEngine), create_autospec(LLMEngine, instance=True)
    inner.get_weight_version.return_value = "3"
    as_they_are = SimpleNamespace(as_in_files=lambda weights: weights)
    vars(engine).update(_engine=inner, _can_sleep=True, _processor=None, _drain=lambda: None, _model=as_they_are)
    vars(engine).update(_is_updating=False, _keeps_base=False, _has_a_fixed_base=has_a_fixed_base)
    engine.sleep()
    engine.begin_load()
    engine.load({})
    engine.finish_load(3)
    assert [(name, *args, *options.values()) for name, args, options in inner.method_calls[:6]] == [
        ("sleep", 2),
        ("wake_up", ["weights"]),
        ("collective_rpc", "start_weight_update"),
        ("collective_rpc", "update_weights", ({"weights": {}},)),
        ("collective_rpc", "finish_weight_update"),
        ("wake_up",),
    ]
    engine.sleep()
    inner.sleep.assert_called_with(level=later_level)
