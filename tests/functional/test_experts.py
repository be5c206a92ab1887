"""Expert parallelism on both backends, with each of the other axes, against one plain transformers process."""

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from tests.support.family_layouts import accepted_layouts
from tests.support.models import load_plain
from tests.support.policies import (
    CPU,
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    start_workers,
)

FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "nemotron_h", "lfm2_moe"]
LAYOUTS = {
    ("dtensor", 2): {
        "ep2": {},
        "cp2 ep2": {"cp": 2},
        "ep2 replicated": {"fsdp_size": 1},
        "ep2 offloaded": {"cpu_offload": True},
    },
    ("dtensor", 4): {
        "dp2 ep2": {},
        "tp2 ep2": {"tp": 2},
        "pp2 ep2": {"pp": 2},
        "hybrid ep2": {"fsdp_size": 2},
        "ep4": {"ep": 4},
    },
    ("megatron", 2): {"ep2": {}, "cp2 ep2": {"cp": 2}},
    ("megatron", 4): {"dp2 ep2": {}, "tp2 ep2": {"tp": 2}, "pp2 ep2": {"pp": 2}},
}
ADAMW = OptimizerSpec(eps=1e-3, weight_decay=0.1, max_grad_norm=0.5)


def layouts():
    for device in ("cpu", "cuda"):
        for backend, count in LAYOUTS:
            marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.megatron] * (backend == "megatron")
            marks += [pytest.mark.slow] * (count == 4 or backend == "megatron")
            yield pytest.param((count, backend, device), id=f"{count} {backend} workers on {device}", marks=marks)


@pytest.fixture(scope="module", params=list(layouts()))
def sites(request):
    count, backend, device = request.param
    with start_workers(count, backend, device) as workers:
        own = LAYOUTS[backend, count]
        yield {name: Site(workers, layout_of(backend, **{"ep": 2} | options)) for name, options in own.items()}


def is_megatron(sites):
    return all(site.layout.backend == "megatron" for site in sites.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_transformers_also_when_a_rank_has_no_sample(sites, family_model, tmp_path, family):
    if is_megatron(sites) and "megatron" not in accepted_layouts(family):
        pytest.skip("Megatron refuses this family")
    folder, samples = family_model(family), make_samples()
    for name, site in sites.items():
        policy = make_policy(site, folder, Budget(24), gradient_checkpointing=name.startswith("cp"))
        assert_plain_gradients(policy, tmp_path / name, load_plain(folder), samples, FULL_LOSS)
        assert_plain_gradients(policy, tmp_path / f"{name} idle", load_plain(folder), samples[:1], FULL_LOSS)


@pytest.mark.slow
def test_a_norm_after_each_expert_is_applied_and_trained(sites, tiny_model, tmp_path):
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_intermediate_size=32)
    folder = tiny_model("ergo", distinct=True, head_dim=16, **sizes)
    probe(Recipe(folder))
    for name, site in sites.items():
        if not isinstance(site.layout, DTensorConfig):
            pytest.skip("Megatron does not take this family")
        if site.layout.sizes.tensor > 1:  # a launch refuses it, because this attention cannot be split by head
            continue
        policy = make_policy(site, folder, Budget(24))
        assert_plain_gradients(policy, tmp_path / name, load_plain(folder), make_samples(), FULL_LOSS)


def test_the_probe_refuses_experts_that_we_compute_otherwise(family_model, monkeypatch):
    monkeypatch.setattr("nemo_rl.models.experts.stacked.run_experts", lambda experts, ranks, inputs: inputs.rows)
    with pytest.raises(UserError, match="does not reproduce their outputs"):
        probe(Recipe(family_model("qwen3_moe")))


def test_a_rank_whose_experts_get_no_token(sites, family_model, tmp_path):
    model = load_plain(family_model("gpt_oss"))
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -100
    model.save_pretrained(tmp_path / "model")
    for name, site in sites.items():
        policy = make_policy(site, str(tmp_path / "model"))
        assert_plain_gradients(policy, tmp_path / name, model, make_samples(), FULL_LOSS)
    gradient = model.model.layers[0].mlp.experts.down_proj.grad
    assert gradient[:2].any() and not gradient[2:].any()


@pytest.mark.parametrize(
    "family", ["gpt_oss", *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek_v3", "qwen3_5_moe"))]
)
def test_a_checkpoint_is_free_of_the_layout_and_a_rank_holds_its_share(sites, family_model, tmp_path, family):
    folder, batches = family_model(family), [Batch.from_samples(make_samples(seed)) for seed in (1, 2, 3)]
    alone = Site(InProcessCluster(CPU).start("policy", PolicyWorker), layout_of("dtensor"))
    unbroken = make_policy(alone, folder, optimizer=ADAMW)
    unbroken.train(batches[0], FULL_LOSS, 1e-2)
    unbroken.save(tmp_path / "first")
    for batch in batches[1:]:
        unbroken.train(batch, FULL_LOSS, 1e-2)
    expected = exported(unbroken)
    for name, site in sites.items():
        here = make_policy(site, folder, Budget(24), ADAMW)
        here.load(tmp_path / "first")
        here.train(batches[1], FULL_LOSS, 1e-2)
        here.save(tmp_path / name)
        back = make_policy(alone, folder, optimizer=ADAMW)
        back.load(tmp_path / name)
        torch.testing.assert_close(exported(here), exported(back), rtol=0, atol=0, check_device=False)
        back.train(batches[2], FULL_LOSS, 1e-2)
        torch.testing.assert_close(exported(back), expected, rtol=1e-4, atol=2e-6)
        total = sum(weight.numel() for key, weight in expected.items() if ".experts." in key)
        held = [
            sum(weight.numel() for key, weight in weights.items() if ".experts." in key)
            for weights in site.workers.call("weights")
        ]
        assert 0 < max(held) <= total / site.layout.sizes.expert  # a stage may have only dense layers


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_grouped_product_is_the_loop_over_experts(family_model, monkeypatch, family):
    results = []
    for has_kernel in (True, False):
        if not has_kernel:
            monkeypatch.setattr("nemo_rl.models.experts.stacked.has_grouped_kernel", lambda *_: False)
        with start_workers(1, "dtensor", "cuda") as workers:
            policy = make_policy(Site(workers, layout_of("dtensor")), family_model(family), precision="bf16")
            metrics = policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.0)
        results.append((metrics["loss"], metrics["grad_norm"]))
    assert results[0] == pytest.approx(results[1], rel=2e-2)
