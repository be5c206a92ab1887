"""Whole runs on one GPU against the same on the CPU, and what only a GPU can show."""

import gc
from dataclasses import replace

import pytest
import torch

from nemo_rl import evaluate, train
from nemo_rl.batch import Batch
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.distributed.gpus import identify
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.models.policy.planner import Budget
from tests.support.models import FAMILIES, load_plain
from tests.support.policies import (
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    saved,
    start_workers,
)
from tests.support.runs import read_rows, untimed, weights_of

pytestmark = pytest.mark.gpu

ON_GPU = "cluster.gpus_per_node=1"
ALGORITHMS = ["sft", "dpo", "rm", "grpo", "ppo"]
OWN_OPTIONS = {
    "grpo": ["generation.backend=builtin", "grpo.kl_coeff=0.1"],
    "ppo": ["generation.backend=builtin", "ppo.critic.adam_eps=1e-3"],
}
BACKENDS = ["dtensor", pytest.param("megatron", marks=pytest.mark.megatron)]


@pytest.fixture
def run(stage, tmp_path):
    """A function from an algorithm, the name of its folder and overrides to a finished run."""

    def finished(algorithm, name, *overrides):
        # With the default epsilon, Adam would turn the rounding of a gradient near 0 into a whole step.
        options = [f"{algorithm}.adam_eps=1e-3", *OWN_OPTIONS.get(algorithm, [])]
        return train(stage(algorithm, *options, f"logger.log_dir={tmp_path}/{name}", *overrides))

    return finished


def on(backend):
    return [ON_GPU, f"policy.megatron_cfg.enabled={backend == 'megatron'}"]


def assert_same_run(actual, expected):
    for ours, theirs in zip(untimed(actual.metrics), untimed(expected.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights_of(actual.checkpoint), weights_of(expected.checkpoint), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rank", [0, 4], ids=["all weights", "lora"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_that_is_resumed_is_the_cpu_s(run, algorithm, rank, backend):
    lora = f"policy.lora.rank={rank}"
    run(algorithm, "gpu", lora, *on(backend), f"{algorithm}.max_num_steps=1")
    resumed = run(algorithm, "gpu", lora, *on(backend))
    assert_same_run(resumed, run(algorithm, "cpu", lora, f"{algorithm}.val_period=1"))


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.02), ("fp16", 0.003)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_and_the_trainer_agree(run, tiny_model, family, precision, error):
    result = run("grpo", "gpu", ON_GPU, f"policy.model_name={tiny_model(family)}", f"policy.precision={precision}")
    for row in result.metrics[1:]:
        assert row["train/logprob_error"] < error
        assert row["train/skipped_updates"] == 0 < row["train/grad_norm"]


def test_evaluation_is_the_cpu_s(stage, tmp_path):
    answers = []
    for gpus in (0, 1):
        folder = tmp_path / f"on_{gpus}"
        options = ["generation.backend=builtin", f"cluster.gpus_per_node={gpus}", f"logger.log_dir={folder}"]
        evaluate(stage("eval", *options))
        answers.append([row["response"] for row in read_rows(folder / "validation/step_0.jsonl")])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ray_actors_that_share_the_gpu_give_the_run_of_one_process(run, monkeypatch, backend):
    expected = run("grpo", "here", *on(backend))

    def apart(*shapes, **options):
        return open_clusters(*shapes, **options | {"needs_processes": True})

    monkeypatch.setattr("nemo_rl.runtime.roles.open_clusters", apart)
    assert_same_run(run("grpo", "apart", *on(backend)), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_offloading_every_role_changes_nothing(run, backend):
    judge = run("rm", "judge", "rm.max_num_steps=1").checkpoint
    options = [*on(backend), f"ppo.env.reward=model:{judge}", "ppo.kl_reward.coeff=0.1"]
    own = "parameters: true, optimizer: true, activations: true"
    offload = [f"policy.offload={{{own}, reference: true, reward_model: true}}", f"ppo.critic.offload={{{own}}}"]
    assert_same_run(run("ppo", "offloaded", *options, *offload), run("ppo", "plain", *options))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_offloaded_model_leaves_the_gpu(tiny_model, backend, precision):
    folder, batch = tiny_model(vocab_size=100_000), Batch.from_samples(make_samples())
    with start_workers(1, backend, "cuda") as workers:
        site, offload = Site(workers, layout_of(backend)), OffloadConfig(parameters=True, optimizer=True)
        # The first update leaves cuBLAS's workspaces behind.
        make_policy(site, folder, precision=precision, role="first").train(batch, FULL_LOSS, 1e-2)
        gc.collect()
        before = torch.cuda.memory_allocated()
        policy = make_policy(site, folder, precision=precision, offload=offload)
        policy.train(batch, FULL_LOSS, 1e-2)
        held = torch.cuda.memory_allocated() - before
        policy.release()
        assert torch.cuda.memory_allocated() - before < 0.01 * held


@pytest.mark.parametrize("code", ["compile", pytest.param("liger", marks=pytest.mark.liger)])
def test_other_kernels_run_and_change_nothing(tiny_model, tmp_path, code):
    folder = tiny_model("qwen3", distinct=True)
    with start_workers(1, "dtensor", "cuda") as workers:
        site = Site(workers, layout_of("dtensor", **{code: True}))
        policy = make_policy(site, folder, Budget(40), gradient_checkpointing=True)
        workers.call("watch", "input_layernorm")
        assert_plain_gradients(policy, tmp_path, load_plain(folder), make_samples(), FULL_LOSS)
        assert workers.call("watched")[0][0].lower().startswith(code)


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *(("dtensor", family) for family in ("llama", "qwen3", "gemma3_text", "gpt2")),
        *(pytest.param("megatron", family, marks=pytest.mark.megatron) for family in ("llama", "qwen3")),
    ],
)
def test_half_precision_gives_about_the_gradient_of_transformers(tiny_model, tmp_path, backend, family, recompute):
    """Its attention kernel is another than that of fp32. Without advantages, no rounding can cross a clip bound."""
    samples = [replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) for s in make_samples()]
    model = load_plain(folder := tiny_model(family, distinct=True))
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    with start_workers(1, backend, "cuda") as workers:
        site = Site(workers, layout_of(backend))
        policy = make_policy(site, folder, precision="fp16", gradient_checkpointing=recompute)
        policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
        for name, gradient in saved(policy, tmp_path, model, "optimizer", "exp_avg.").items():
            expected = model.get_parameter(name).grad
            assert (gradient - expected).norm() < 0.01 * expected.norm(), name


def test_a_step_s_use_of_the_gpu_is_measured_and_profiled(toy):
    result = train(toy(ON_GPU, "generation.backend=builtin", "profile={steps: [2], memory: true}"))
    row, folder = result.metrics[2], result.log_dir / "profile/step_2"
    assert 0 < row["perf/policy_memory_gib"] < row["gpu/memory_gib"]
    assert 0 <= row["gpu/utilization"] <= 1
    assert ("perf/mfu" in row) == bool(identify(torch.cuda.get_device_name()))
    assert {path.name for path in folder.iterdir()} == {"driver.memory.pickle", "driver.trace.json.gz"}
