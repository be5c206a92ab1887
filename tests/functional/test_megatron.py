"""Megatron beyond the contract: a real model, its own settings, and whole runs through Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from nemo_rl import export, load_config, train
from nemo_rl.batch import Batch, Sample
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.config.policy import LoraConfig
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from tests.support.models import load_plain, plain_logprobs
from tests.support.policies import (
    FULL_LOSS,
    MEGATRON_ON_CPU,
    TEMPERATURE,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    start_workers,
)
from tests.support.routes import routed_by_hand, with_random_routes
from tests.support.runs import read_rows, stage_overrides, start_command, untimed, weights_of

pytestmark = pytest.mark.megatron

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGATRON = ["policy.megatron_cfg.enabled=true", f"plugins=[{MEGATRON_ON_CPU}]", "cluster.workers_per_node=2"]
TP2, PP2, CP2, EP2 = (
    f"policy.megatron_cfg.{kind}_parallel_size=2"
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)


def assert_same_run(folder, other):
    for ours, theirs in zip(untimed(read_rows(folder / "metrics.jsonl")), untimed(other.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    checkpoint = folder / "checkpoints" / other.checkpoint.name
    torch.testing.assert_close(weights_of(checkpoint), weights_of(other.checkpoint), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("layout", [TP2, PP2], ids=["tp2", "pp2"])
@pytest.mark.parametrize(("script", "algorithm"), [("run_grpo_math.py", "grpo"), ("run_sft.py", "sft")])
@pytest.mark.slow_except("sft-tp2")
def test_the_examples_give_one_plain_worker_s_result(tmp_path, tiny_model, script, algorithm, layout):
    options = [
        *stage_overrides(algorithm, tmp_path, tiny_model()),
        f"{algorithm}.adam_eps=1e-3",
        "data.val_dataset_key=null",
    ]
    options += ["checkpoint.export_final=false", *["grpo.kl_coeff=0.1"] * (algorithm == "grpo")]
    command = [sys.executable, EXAMPLES / script, *options, *MEGATRON, layout]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 x cpu (megatron, " in result.stdout + result.stderr
    config = EXAMPLES / "configs" / script.removeprefix("run_").replace(".py", ".yaml")
    alone = train(load_config(algorithm, config, [*options, f"logger.log_dir={tmp_path}/alone"]))
    assert_same_run(tmp_path / algorithm, alone)


@pytest.mark.parametrize(
    "layout", [["cluster.workers_per_node=2"], [*MEGATRON, TP2], [*MEGATRON, PP2]], ids=["dtensor", "tp2", "pp2"]
)
@pytest.mark.slow
def test_a_policy_that_is_its_own_teacher_learns_as_from_a_second_model(tmp_path, tiny_model, layout):
    folder = tiny_model(initializer_range=0.2)
    options = [*stage_overrides("sft", tmp_path, folder), "policy.lora.rank=2", "policy.max_tokens_per_micro_batch=64"]
    options += ["sft={adam_eps: 1e-3, max_num_steps: 3}", "sft.teacher.hint='{prompt} {response}'"]
    train(load_config("sft", None, [*options, *layout]))
    options += [f"sft.teacher.model_name={folder}", f"logger.log_dir={tmp_path}/apart"]
    assert_same_run(tmp_path / "sft", train(load_config("sft", None, options)))


@pytest.mark.parametrize(
    ("algorithm", "family", "options"),
    [
        ("dpo", "qwen2", [CP2, "policy.lora.rank=4"]),
        ("rm", "qwen3", [TP2]),
        (
            "ppo",
            "qwen3_moe",
            [EP2, "ppo.critic.adam_eps=1e-3", "ppo.value_learning_rate=1e-3", "ppo.kl_reward.coeff=0.1"],
        ),
    ],
    ids=["dpo", "rm", "ppo"],
)
@pytest.mark.slow
def test_a_run_moves_from_dtensor_to_megatron_and_back(tmp_path, tiny_model, algorithm, family, options):
    layout, *rest = options
    options = [*stage_overrides(algorithm, tmp_path, tiny_model(family)), *rest]
    options += [f"{algorithm}.adam_eps=1e-3", f"{algorithm}.val_period=1"]

    def on_dtensor(steps, *more):
        return train(load_config(algorithm, None, [*options, f"{algorithm}.max_num_steps={steps}", *more]))

    on_dtensor(1)
    process = start_command(algorithm, *options, f"{algorithm}.max_num_steps=3", *MEGATRON, layout)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert_same_run(on_dtensor(4).log_dir, on_dtensor(4, f"logger.log_dir={tmp_path}/alone"))


@pytest.mark.slow
def test_rl_with_replay_and_a_reward_model_gives_one_plain_worker_s_result(tmp_path, tiny_model, family_model):
    scorer = tmp_path / "scorer"
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model("qwen3"), num_labels=1).save_pretrained(
        scorer
    )
    transformers.AutoTokenizer.from_pretrained(tiny_model("qwen3")).save_pretrained(scorer)
    options = [*stage_overrides("grpo", tmp_path, family_model("deepseek_v3")), f"grpo.env.reward=model:{scorer}"]
    options += [
        "grpo.max_num_steps=2",
        "grpo.adam_eps=1e-3",
        "data.val_dataset_key=null",
        "checkpoint.export_final=false",
    ]
    process = start_command("grpo", *options, *MEGATRON, TP2)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    alone = train(load_config("grpo", None, [*options, f"logger.log_dir={tmp_path}/alone"]))
    assert alone.metrics[-1]["train/grad_norm"] > 0 and "train/rerouted" in alone.metrics[-1]
    assert_same_run(tmp_path / "grpo", alone)


def test_its_settings_are_checked_before_a_worker_starts(tmp_path, tiny_model):
    """In one other process, because the plugin changes torch."""
    cases = [
        ("{moe_token_dispatcher_type: allgather}", [EP2], "use alltoall"),
        ("{moe_token_dispatcher_type: flex}", [EP2], "needs DeepEP"),
        ("{moe_token_dispatcher_type: bogus}", [], "choose from"),
        ("{moe_router_fusion: true}", [], "needs Transformer Engine"),
        ("{gradient_accumulation_fusion: true}", [], "needs Apex"),
        ("{distribute_saved_activations: true}", [TP2, "policy.gradient_checkpointing=true"], "sequence parallel"),
        ("{recompute_num_layers: 1}", [], "has no effect: recompute_granularity is not full"),
        ("{recompute_granularity: selective}", ["policy.gradient_checkpointing=true"], "checkpointing has no effect"),
        ("{batch_p2p_comm: false}", [], "has no effect: there is one stage"),
        ("{hidden_dropout: 0.1}", [], "depends on the layout"),
        ("{}", [], "the experts will run one at a time"),
    ]
    base = [*stage_overrides("sft", tmp_path, tiny_model("qwen3_moe")), *MEGATRON]
    runs = [[*base, f"policy.megatron_cfg.transformer_config_kwargs={settings}", *more] for settings, more, _ in cases]
    command = [sys.executable, "-m", "tests.support.preflight", json.dumps(runs)]
    said = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    for text, (*_, expected) in zip(said, cases, strict=True):
        assert expected in text


@pytest.mark.slow
def test_transformer_engine_s_fusions_are_on_wherever_it_is_used(tiny_model, monkeypatch):
    """Megatron's config validates them, and looks no further than whether the fused functions exist."""
    from megatron.core.transformer.moe import moe_utils

    from nemo_rl.models.policy.megatron import model

    monkeypatch.setattr(model, "te", SimpleNamespace(HAVE_TE=True))
    for name in (
        "permute",
        "permute_with_probs",
        "sort_chunks_by_index",
        "sort_chunks_by_index_with_probs",
        "unpermute",
    ):
        monkeypatch.setattr(moe_utils, f"fused_{name}", object())
    config = Recipe(tiny_model("qwen3_moe")).config()

    def fusions(dtype, **chosen):
        layout = layout_of("megatron", ep=2, transformer_config_kwargs=chosen)
        settings = model.transformer_config(config, layout, dtype, torch.device("cuda"), recompute=True)
        return settings.moe_grouped_gemm, settings.moe_permute_fusion, settings.bias_activation_fusion

    assert fusions(torch.bfloat16) == (True, True, True)
    assert fusions(torch.bfloat16, moe_permute_fusion=False) == (True, False, True)
    assert fusions(torch.float32) == (False, False, False)


def test_one_worker_trains_and_sends_its_weights(tmp_path, tiny_model):
    folder = tiny_model()
    model = load_plain(folder)
    with start_workers(1, "megatron") as workers:
        policy = make_policy(Site(workers, layout_of("megatron")), folder)
        assert_plain_gradients(policy, tmp_path, model, make_samples(), FULL_LOSS)
        weights = exported(policy)
    torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=0)


class TestOnTwoWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def workers():
        with start_workers(2, "megatron") as workers:
            yield workers

    @pytest.mark.slow
    def test_a_real_model_gives_transformers_log_probs_and_comes_back_bit_for_bit(self, workers, tmp_path):
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOL), load_plain(SMOL)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Name a river."}], return_dict=False)
        responses = tokenizer(["The Nile, which flows north.", "The Danube."]).input_ids
        batch = Batch.from_samples([Sample(prompt + r, [False] * len(prompt) + [True] * len(r)) for r in responses])
        policy = make_policy(Site(workers, layout_of("megatron", pp=2)), SMOL)
        expected = torch.cat([plain_logprobs(model, prompt, response, TEMPERATURE) for response in responses])
        actual = policy.forward(batch, "logprobs")["logprobs"][batch["trained"]]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

        policy.save(tmp_path / "step_1/policy")
        for part in (tokenizer, model.config):
            part.save_pretrained(tmp_path / "step_1/policy/huggingface")
        CheckpointStore(tmp_path).commit(tmp_path / "step_1", 1, {}, {})
        ours = load_file(export(tmp_path / "step_1", tmp_path / "out", "bf16") / "model.safetensors")
        theirs = load_file(hf_hub_download(SMOL, "model.safetensors"))
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name].view(torch.int16), theirs[name].view(torch.int16)) for name in theirs)

    @pytest.mark.parametrize(
        "settings",
        [
            {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "layernorm", "moe"]},
            {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
            {"bias_activation_fusion": True, "bias_dropout_fusion": True, "deallocate_pipeline_outputs": True},
            {"moe_token_dispatcher_type": "allgather", "moe_router_dtype": "fp32"},
        ],
        ids=lambda settings: next(iter(settings.items())).__repr__(),
    )
    def test_its_own_settings_change_nothing(self, workers, tiny_model, tmp_path, settings):
        axis = "pp" if "deallocate_pipeline_outputs" in settings else "tp" if "moe_router_dtype" in settings else "ep"
        folder = tiny_model("qwen3_moe", mlp_only_layers=[0])
        site = Site(workers, layout_of("megatron", **{axis: 2}, transformer_config_kwargs=settings))
        policy = make_policy(site, folder, Budget(24))
        workers.call("watch", "input_layernorm")
        assert_plain_gradients(policy, tmp_path, load_plain(folder), make_samples(), FULL_LOSS)
        assert ("NoneType" in workers.call("watched")[0]) == (
            "recompute_granularity" in settings
        )  # a pass without a graph

    @pytest.mark.parametrize(
        ("family", "layers", "axis", "settings"),
        [
            ("deepseek_v3", 1, "tp", {"recompute_granularity": "selective", "recompute_modules": ["moe", "layernorm"]}),
            # Without Transformer Engine, a router that took the fused kernel would fail.
            ("gpt_oss", 2, "pp", {"moe_router_fusion": True}),
        ],
        ids=["recomputed experts", "a fused router"],
    )
    def test_its_own_settings_do_not_bypass_replay(
        self, workers, family_model, tmp_path, family, layers, axis, settings
    ):
        folder, samples = family_model(family), with_random_routes(make_samples(), layers)
        model = load_plain(folder)
        routed_by_hand(model, samples)
        site = Site(workers, layout_of("megatron", **{axis: 2}, transformer_config_kwargs=settings))
        assert_plain_gradients(make_policy(site, folder, Budget(40)), tmp_path, model, samples, FULL_LOSS)

    @pytest.mark.parametrize("rank", [0, 4], ids=["hidden_dropout", "lora"])
    def test_dropout_leaves_the_copies_of_a_weight_equal(self, workers, tiny_model, rank):
        settings = {} if rank else {"hidden_dropout": 0.1}
        site = Site(workers, layout_of("megatron", tp=2, sequence_parallel=False, transformer_config_kwargs=settings))
        policy = make_policy(site, Recipe(tiny_model(), lora=LoraConfig(rank=rank, dropout=0.1)))
        for seed in range(3):
            policy.train(Batch.from_samples(make_samples(seed)), FULL_LOSS, 1e-2)
        name = "decoder.layers.0." + (
            "self_attention.linear_qkv.adapter.factors.lora_A0" if rank else "input_layernorm.weight"
        )
        torch.testing.assert_close(*(weights[name] for weights in workers.call("weights")), rtol=0, atol=0)

    @pytest.mark.parametrize("settings", [{"moe_aux_loss_coeff": 1.0}, {"hidden_dropout": 0.5}], ids=str)
    def test_settings_that_change_training_leave_the_forward_pass_alone(self, workers, tiny_model, settings):
        results, batch = [], Batch.from_samples(make_samples())
        for each in ({}, settings):
            policy = make_policy(
                Site(workers, layout_of("megatron", transformer_config_kwargs=each)), tiny_model("qwen3_moe")
            )
            results.append((policy.train(batch, FULL_LOSS, 0.0)["grad_norm"], policy.forward(batch, "logprobs")))
        assert results[1][0] != pytest.approx(results[0][0], rel=1e-3)
        torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.vllm
def test_a_user_s_loop_runs_on_megatron_with_vllm(tmp_path, tiny_model):
    (tmp_path / "empty.yaml").write_text("{}")
    options = [*stage_overrides("grpo", tmp_path, tiny_model()), "grpo.max_num_steps=3", "grpo.learning_rate=1e-2"]
    vllm = ["generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]
    megatron = ["policy.megatron_cfg.enabled=true", f"plugins=[{MEGATRON_ON_CPU}]"]
    script = EXAMPLES / "loops" / "expert_iteration.py"
    command = [sys.executable, script, "--config", tmp_path / "empty.yaml", *options, *megatron, *vllm]
    environment = os.environ | vllm_settings.ENVIRONMENT
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "(megatron" in output
    assert "with the vllm engine" in output

    first, *steps = read_rows(tmp_path / "grpo/metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert all(step["train/grad_norm"] > 0 for step in steps)
    assert steps[-1]["train/accepted_so_far"] == sum(step["train/accepted"] for step in steps)
    # Validation is greedy, so the reward can rise only if vLLM has received Megatron's weights.
    assert steps[-1]["val/reward"] > first["val/reward"]


def test_multimodal_models_train_on_text(family_model, tmp_path):
    with start_workers(1, "megatron") as workers:
        for family in ("qwen3_vl", "qwen3_vl_moe", "mistral3"):
            folder = family_model(family)
            policy = make_policy(Site(workers, layout_of("megatron")), folder, role=family)
            assert_plain_gradients(
                policy, tmp_path / family, load_plain(folder), make_samples(sizes=(4, 2, 3, 4, 4)), FULL_LOSS
            )
