"""The real vLLM reports its routes and what a cut-off left, and the trainer replays them."""

import json

import pytest

import nemo_rl
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.sampling import why_no_routes
from nemo_rl.tracking.run_folder import RunFolder
from tests.support import trace_checks
from tests.support.engines import engines
from tests.support.forked_vllm import forking
from tests.support.replay import ASYNCHRONOUS_TURNS, assert_replayed_exactly, save_model_whose_routing_flips
from tests.support.runs import toy_overrides

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

VLLM = ["generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]


@pytest.fixture(scope="module")
def in_a_fork():
    with forking() as call:
        yield call


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss", "qwen3_5_moe", "llama4", "nemotron_h", "lfm2_moe"])
def test_traces_are_those_of_plain_transformers(in_a_fork, family_model, family):
    in_a_fork(trace_checks.check_traces, Recipe(family_model(family)))


def test_unusual_requests(in_a_fork, family_model):
    in_a_fork(trace_checks.check_unusual_requests, Recipe(family_model("qwen3_moe")))


def test_in_bf16_replay_lowers_the_gap_to_that_of_a_dense_model(in_a_fork, tmp_path, tiny_model):
    folder = save_model_whose_routing_flips(tmp_path / "moe")
    dense = tiny_model("qwen3", num_hidden_layers=4)

    def gap(name, model, *options):
        overrides = [*toy_overrides(tmp_path, model), *VLLM, "policy.precision=bf16", *options]
        overrides += [f"logger.log_dir={tmp_path / name}", "grpo.max_num_steps=1", "data.val_dataset_name=null"]
        overrides += ["generation.max_new_tokens=24", "generation.ignore_eos=true"]
        return in_a_fork(trace_checks.train_in_this_process, overrides)[-1]["train/logprob_error"]

    replayed = gap("replayed", folder)
    of_dense = gap("dense", dense)
    with_own_routes = gap("own routes", folder, "grpo.router_replay=false")
    print(replayed, of_dense, with_own_routes)
    assert replayed < 1.5 * of_dense and with_own_routes > 3 * replayed


def test_a_lora_run_replays_routes_and_is_examined(in_a_fork, tmp_path, family_model):
    overrides = [*toy_overrides(tmp_path, family_model("qwen3_moe")), *VLLM, "data.val_dataset_name=null"]
    overrides += ["policy.lora.rank=8", "grpo.max_logprob_error=1e-9", "generation.min_p=0.5"]
    last = in_a_fork(trace_checks.train_in_this_process, overrides)[-1]
    assert last["train/logprob_error"] < 1e-4 and last["train/rerouted"] == 0
    assert RunFolder(tmp_path / "run").diagnoses()[0].cause == "rounding"


def test_both_are_replayed_in_an_asynchronous_run_of_several_turns(toy, family_model, monkeypatch):
    for name, value in vllm_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    config = toy(f"policy.model_name={family_model('glm4_moe')}", *VLLM, *ASYNCHRONOUS_TURNS)
    assert_replayed_exactly(nemo_rl.train(config).metrics)


def test_traces_under_tensor_and_expert_parallelism(family_model):
    recipe = Recipe(family_model("qwen3_moe"))
    with engines("vllm", recipe.name, 2, reports=True, tensor_parallel_size=2, expert_parallel_size=2) as rig:
        trace_checks.assert_traces_follow_updates(rig.generation, trace_checks.plain_with_routing(recipe))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        (
            "qwen3_moe",
            ["generation.vllm_cfg.pipeline_parallel_size=2", "cluster.workers_per_node=2"],
            "pipeline_parallel",
        ),
        ("qwen3_moe", ["generation.vllm_cfg.enable_prefix_caching=false"], "enable_prefix_caching"),
        ("deepseek_v3", [], "latent attention"),
    ],
)
def test_the_plan_knows_where_vllm_reports_no_routes(toy, family_model, family, options, reason):
    config = toy(f"policy.model_name={family_model(family)}", *VLLM, *options)
    plan = make_plan(config, plan_model(config))
    assert not plan.engine.reports_routes
    assert reason in why_no_routes(plan.engine, plan.shapes)
