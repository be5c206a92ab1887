"""The values that the memory planner chooses for options that are null."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
import yaml

from nemo_rl import evaluate, load_config, train
from nemo_rl.batch import Batch, Sample
from nemo_rl.distributed.gpu_memory import GpuMemory
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.policy.planner import plan
from nemo_rl.models.policy.trainer import Trainer
from nemo_rl.runtime.plan.memory.choosing import choose
from nemo_rl.runtime.plan.memory.fitting import shortages
from nemo_rl.runtime.plan.memory.memory import phases
from nemo_rl.runtime.plan.memory.text import describe_choices
from nemo_rl.runtime.plan.notices import run_facts, warn_of_unused_options
from nemo_rl.runtime.plan.placement import policy_shape
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from tests.support.manual import ROOT

GIB = 2**30
SHARE = "generation.vllm_cfg.gpu_memory_utilization"
# Qwen2.5-1.5B has 1.54e9 weights, and its cache takes 28 KiB for a token.
QWEN = dict(
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
ENGINE_WEIGHTS = 2 * 1.54e9


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """A function that plans the main GRPO recipe for a GPU of so many GiB."""
    folder, models = tmp_path_factory.mktemp("qwen"), ModelConfigs(with_gpus=True)
    transformers.Qwen2Config(**QWEN).save_pretrained(folder)

    def run(gib, *overrides, used=0):
        overrides = [f"policy.model_name={folder}", *overrides]
        config = load_config("grpo", ROOT / "examples/configs/grpo_math_1B.yaml", overrides)
        run_plan = make_plan(config, models)
        homes = [home for home, shape in run_plan.shapes.items() if gib and shape.gpus_per_node]
        return choose(replace(run_plan, gpus={home: GpuMemory(gib * GIB, (gib - used) * GIB) for home in homes}))

    return run


def printed(text):
    return re.findall(r"(?m)^  (\S+=\S+)$", text)


def test_nothing_is_offloaded_or_recomputed_where_everything_fits(planned):
    run_plan = planned(139)
    assert not any(value for key, value in run_plan.chosen.items() if "offload" in key or "checkpointing" in key)
    arguments = vllm.arguments(run_plan.engine)
    assert arguments["max_num_seqs"] >= 32 * 16
    assert arguments["gpu_memory_utilization"] * 139 * GIB > ENGINE_WEIGHTS + (32 + 32 * 16) * 512 * 28 * 1024
    assert run_plan.engine.options.sync_bucket_bytes == GIB


@pytest.mark.parametrize("backend", ["vllm", "sglang", "builtin"])
@pytest.mark.parametrize("gib", [39, 79])
def test_the_choices_fit_with_a_margin(planned, backend, gib):
    run_plan = planned(gib, f"generation.backend={backend}")
    assert not shortages(run_plan)
    assert max(phase.total for phase in phases(run_plan)) < 0.86 * gib * GIB


def test_a_small_gpu_saves_memory_and_gives_the_engine_the_rest(planned):
    run_plan = planned(39, "grpo.num_prompts_per_step=128")
    policy = run_plan.roles[0].spec
    assert policy.gradient_checkpointing or policy.offload.optimizer
    assert not policy.offload.activations
    assert policy.offload.parameters and run_plan.chosen[SHARE] > 0.7


def test_the_engine_leaves_room_for_models_that_stay_and_for_other_programs(planned):
    stay = "policy.offload={parameters: false, reference: false}", "generation.offload=true"
    models = (2 + 2 + 4 + 2) * 1.54e9 / GIB  # the policy's weights, remainders and moments, and the reference
    assert 0.4 * 79 < planned(79, *stay).chosen[SHARE] * 79 < 79 - models - 10
    assert planned(79, *stay, used=20).chosen[SHARE] * 79 < 79 - models - 10 - 20
    assert planned(79, "cluster.resources.gpu_memory_fraction=0.45").chosen[SHARE] < 0.45
    assert planned(79, "generation.cluster.gpus_per_node=1").chosen[SHARE] > 0.75


@pytest.mark.parametrize("gib", [23, 139])
def test_what_the_user_set_stays_even_at_its_usual_value(planned, gib):
    mine = ["generation={max_num_seqs: 256, sync_bucket_mib: 256, offload: true}", f"{SHARE}=0.5"]
    mine += ["policy={gradient_checkpointing: false, max_tokens_per_micro_batch: 8192}"]
    mine += ["policy.offload={parameters: true, reference: true, optimizer: false, activations: false}"]
    run_plan = planned(gib, *mine)
    assert run_plan.chosen == {}
    assert run_plan.engine.options.vllm_cfg.gpu_memory_utilization == 0.5
    assert not run_plan.roles[0].spec.gradient_checkpointing


def test_the_printed_overrides_repeat_the_plan(planned):
    first = planned(39)
    again = planned(39, *printed("\n".join(describe_choices(first))))
    assert again.chosen == {} and phases(again) == phases(first)


def test_sequences_follow_the_step_and_the_validation(planned):
    def sequences(*overrides, gib=79):
        return planned(gib, *overrides).chosen["generation.max_num_seqs"]

    assert sequences("data.val_max_samples=10") == 512
    assert sequences("data.val_max_samples=10", "cluster.gpus_per_node=8") == 256
    assert sequences("data.val_max_samples=1000") == 1024
    assert sequences("generation.vllm_cfg.max_num_batched_tokens=100") == 100  # vLLM refuses more
    assert sequences("policy.max_seq_len=16384", "generation.max_new_tokens=16000", gib=39) == 256


def test_micro_batches_stay_where_they_change_the_result(planned):
    lora = ["policy.lora.rank=16", "policy.gradient_checkpointing=false"]
    assert planned(23, *lora).roles[0].budget.limit < 8192
    assert planned(23, *lora, "policy.lora.dropout=0.1").roles[0].budget.limit == 8192


@pytest.mark.parametrize(
    ("gib", "overrides"), [(0, []), (139, ["policy.hf_config_overrides.attn_implementation=eager"])]
)
def test_what_cannot_be_estimated_gets_the_usual_values(planned, gib, overrides):
    run_plan = planned(gib, *overrides)
    options, policy = run_plan.engine.options, run_plan.roles[0].spec
    assert (options.max_num_seqs, options.sync_bucket_mib, options.offload) == (256, 256, True)
    assert options.vllm_cfg.gpu_memory_utilization == 0.5
    assert policy.offload.parameters and not policy.gradient_checkpointing


def test_the_copies_of_keys_are_counted_for_the_worst_micro_batch(planned):
    run_plan = planned(79)
    role = run_plan.roles[0]
    trained = [False] * 511 + [True]
    samples = [Sample([group] * 511 + [n], trained, group, group) for group in range(32) for n in range(16)]
    batch = Batch.from_samples(samples)
    (micro_batches,) = plan(batch, 1, role.budget)
    trees = [PrefixTree.of(batch.select(micro.samples).split("tokens")) for micro in micro_batches]
    copied = max(sum(len(tree.paths[sequence]) for sequence, _ in tree.branches) for tree in trees)
    assert copied > 10 * role.budget.limit
    assert copied <= run_plan.unshared_tokens(role) < 1.5 * copied
    training = next(phase for phase in phases(run_plan) if phase.name == "training the policy")
    assert training.parts["key copies"] > copied * 2 * 256 * 2


def test_on_a_cpu_the_engine_keeps_its_base_while_an_adapter_trains(planned):
    def held(rank, *overrides):
        on_cpu = ["cluster.gpus_per_node=0", "generation.backend=builtin", "policy.precision=bf16"]
        run_plan = planned(79, *on_cpu, f"policy.lora.rank={rank}", *overrides)
        assert run_plan.chosen == {}
        return next(phase for phase in phases(run_plan) if phase.name == "training the policy").parts.get(
            "engine weights"
        )

    assert held(0) is None and held(1, "cluster.workers_per_node=2") == pytest.approx(ENGINE_WEIGHTS, rel=0.01)
    assert held(1) < 0.01 * ENGINE_WEIGHTS  # in the trainer's process, it borrows the base


def test_an_engine_cannot_borrow_embeddings_whose_rows_an_adapter_trains(planned):
    run_plan = planned(79, "generation.backend=builtin", "policy.precision=bf16", "policy.lora.rank=1")
    recipe = replace(run_plan.engine.recipe, unlearned_tokens=(3,))
    with_rows = replace(run_plan, engine=replace(run_plan.engine, recipe=recipe))
    before, after = (
        next(phase.parts["engine weights"] for phase in phases(each) if "cache" in phase.parts)
        for each in (run_plan, with_rows)
    )
    assert after - before == 2 * run_plan.sizes_by_role["policy"].ends


class Loading(BaseException):
    """The first model is about to load."""


@pytest.mark.parametrize("algorithm", ["sft", "grpo", "eval"])
def test_a_launch_prints_its_choices_and_starts_its_workers_with_them(stage, monkeypatch, capsys, algorithm):
    """There is no GPU, so CUDA's answers are given here, and the run ends where it would first use one."""
    specs = {}

    def load_a_model(self, spec, *more):
        specs["policy"] = spec
        raise Loading

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (70 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(BuiltinEngine, "__init__", lambda self, spec, slot: specs.update(engine=spec))
    monkeypatch.setattr(Trainer, "__init__", load_a_model)
    config = stage(algorithm, "cluster.gpus_per_node=1", "generation.backend=builtin")
    with pytest.raises(Loading):
        evaluate(config) if algorithm == "eval" else train(config)
    output = "".join(capsys.readouterr())
    assert "for GPUs of 80 GiB with 70 free" in output
    choices = printed(output)
    if algorithm == "sft":
        assert "policy.offload.optimizer=false" in choices and specs["policy"].offload.optimizer is False
    else:
        assert "generation.sync_bucket_mib=1024" in choices and specs["engine"].options.sync_bucket_mib == 1024
        assert "policy.offload.parameters=false" in choices and specs["policy"].offload.parameters is False


def test_a_run_saves_its_nulls_and_resumes_whatever_they_become(stage):
    concrete = ["generation={max_num_seqs: 256, sync_bucket_mib: 256, offload: true}", f"{SHARE}=0.5"]
    concrete += ["policy={gradient_checkpointing: false, offload: {optimizer: false, activations: false}}"]
    train(stage("sft", "sft.max_num_steps=1", *concrete))
    result = train(stage("sft", "sft.max_num_steps=2"))
    assert "Resuming from" in (result.log_dir / "training.log").read_text()
    saved = yaml.safe_load((result.log_dir / "config.yaml").read_text())
    assert saved["generation"]["max_num_seqs"] is None and saved["policy"]["gradient_checkpointing"] is None


@pytest.mark.parametrize("algorithm", ["sft", "ppo", "eval"])
def test_the_usual_values_give_no_notice(stage, caplog, algorithm):
    """A `config.yaml` from before the planner holds them all."""

    def notices(*overrides):
        caplog.clear()
        config = stage(algorithm, *overrides)
        shape = policy_shape(config)
        warn_of_unused_options(config, run_facts(config, {"policy": shape, "generation": shape}, engine="builtin"))
        return set(caplog.messages)

    held = "{gradient_checkpointing: false, offload: {optimizer: false, activations: false}}"
    usual = ["generation={max_num_seqs: 256, sync_bucket_mib: 256, offload: true}", f"policy={held}"]
    usual += [f"{SHARE}=0.5", "generation.sglang_cfg.gpu_memory_utilization=0.5", f"ppo.critic={held}"]
    assert notices(*usual) == notices()
    assert len(notices(f"{SHARE}=0.6", "policy.offload.optimizer=true") - notices()) == 2


def test_vllm_s_cache_holds_its_max_model_len(planned):
    """It refuses to start otherwise."""
    longest = 2**20
    run_plan = planned(
        79,
        "policy.lora.rank=16",
        "data.val_max_samples=10",
        "grpo.num_prompts_per_step=2",
        f"generation.vllm_cfg.max_model_len={longest}",
    )
    assert run_plan.chosen[SHARE] * 79 * GIB > ENGINE_WEIGHTS + longest * 28 * 1024


def test_a_teacher_s_memory_counts_its_hint_and_no_weights_that_it_shares(planned):
    folder = planned(80).config.policy.model_name

    def scoring(hint_tokens, *overrides):
        keys = [f"policy.model_name={folder}", "policy.lora.rank=8", "distill.teacher.hint='{prompt} {answer}'"]
        keys += ["policy.max_seq_len=4096", "policy.max_tokens_per_micro_batch=4096", "generation.backend=builtin"]
        config = load_config("distill", None, [*keys, "cluster.gpus_per_node=1", "data.dataset_name=rows", *overrides])
        run_plan = replace(make_plan(config, ModelConfigs(with_gpus=True)), known_hint_tokens=hint_tokens)
        return next(phase for phase in phases(run_plan) if phase.name == "scoring with the teacher")

    assert scoring(4096).parts["activations"] == pytest.approx(2 * scoring(0).parts["activations"])
    apart = scoring(0, f"distill.teacher.model_name={folder}")
    assert apart.total - scoring(0).total == pytest.approx(2 * 1.54e9, rel=0.02)
