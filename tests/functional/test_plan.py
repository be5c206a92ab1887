"""`nemo-rl plan` and `nemo-rl doctor`. benchmarks/planner.py holds the estimates against measurements."""

import re
import shlex
import sys
import tomllib

import pytest
import transformers

from nemo_rl import extras, train
from nemo_rl.cli import main
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.runtime.plan import doctor

LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)


@pytest.fixture
def plan(tmp_path, capsys):
    """Of a folder that holds only a config, and data that does not exist."""
    transformers.LlamaConfig(**LLAMA_8B, max_position_embeddings=8192).save_pretrained(tmp_path)

    def run(algorithm, *arguments, status=0):
        assert (
            main(["plan", algorithm, f"policy.model_name={tmp_path}", "data.dataset_name=none", *arguments]) == status
        )
        return "".join(capsys.readouterr())

    return run


def test_the_sizes_are_those_that_the_makers_give():
    llama = ModelSizes.of(skeleton(transformers.LlamaConfig(**LLAMA_8B)), None)
    assert (llama.weights, llama.feed_forward, llama.keys) == (8_030_261_248, 14336, 1024)
    sizes = dict(num_hidden_layers=48, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    qwen = ModelSizes.of(skeleton(transformers.Qwen3MoeConfig(**sizes)), None)
    assert (round(qwen.weights / 1e9, 1), round((qwen.active + qwen.ends) / 1e9, 1)) == (30.5, 3.4)


@pytest.mark.parametrize("family", ["apertus", "gemma4_text", "mamba", "gpt2"])
def test_unusual_families_have_sizes_too(family):
    model = skeleton(transformers.AutoConfig.for_model(family))
    assert ModelSizes.of(model, None).weights == pytest.approx(model.num_parameters(), rel=1e-6)


def test_it_gives_roles_batches_and_memory_for_a_cluster_that_is_not_here(plan):
    printed = plan(
        "ppo",
        *["--gpu=H100", "cluster={num_nodes: 2, gpus_per_node: 8}", "generation.cluster.gpus_per_node=4"],
        *["generation.backend=vllm", "generation.vllm_cfg.tensor_parallel_size=2", "ppo.kl_coeff=0.1"],
        *["ppo={num_prompts_per_step: 64, num_generations_per_prompt: 4, global_batch_size: 128}"],
        *["policy={gradient_checkpointing: true, offload: {optimizer: false}}"],
    )
    assert re.search(
        r"8 GPUs on each of 2 nodes, in turns\n +policy: 8.03B.*\n +reference: .*frozen.*\n +critic: 7.5B", printed
    )
    assert "4 GPUs\n    engine: vllm, 2 replicas of 2 workers" in printed
    assert "64 prompts x 4 responses = 256 samples\n  2 updates of 128 samples" in printed
    assert "8 samples of an update for each of 16 replicas, in at most 4 micro-batches of 8,192 tokens" in printed
    # 8.03e9 weights over 16 GPUs, at 4 bytes each for the weight, its gradient and its two moments.
    assert re.search("training the policy .* weights 1.9, gradients 1.9, optimizer 1.9", printed)
    assert "It fits" in printed


def test_the_cache_of_a_graphed_engine_is_rounded_up(plan):
    def cache(*more):
        sizes = "generation={max_num_seqs: 130, max_new_tokens: 520}", "grpo.num_prompts_per_step=32"
        printed = plan("grpo", "--gpu=H100", "generation.backend=builtin", "policy.max_seq_len=600", *sizes, *more)
        return float(re.search(r"cache ([\d.]+)", printed)[1])

    # A graph pads 130 rows to 192. The tokens grow in the same steps with it and without.
    assert cache() == pytest.approx(192 / 130 * cache("generation.cuda_graphs=false"), rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "titles"),
    [
        (
            [
                "sft",
                "--gpu=A100-40GB",
                "cluster.gpus_per_node=8",
                "policy={gradient_checkpointing: false, offload: {activations: false}}",
                "sft={micro_batch_size: 4, gradient_accumulation_steps: 2}",
            ],
            ["With these"],
        ),
        (["grpo", "--gpu=32", "generation.backend=vllm"], ["With more GPUs", "With LoRA"]),
    ],
)
def test_what_it_proposes_fits_and_keeps_the_updates(plan, arguments, titles):
    printed = plan(*arguments)
    proposals = re.findall(r"(With these|With more GPUs|With LoRA).*\n  (.*)", printed)
    assert [title for title, _ in proposals] == titles, printed
    for _, overrides in proposals:
        after = plan(*arguments, *overrides.split())
        assert "It fits" in after
        assert re.findall("update of .*", after)[0] == re.findall("update of .*", printed)[0]


def test_a_gpu_without_bf16_needs_a_whole_master_weight(plan):
    assert "weights 15.0, gradients 29.9" in plan("sft", "--gpu=L4")  # 8.03e9 weights, at 2 and 4 bytes
    assert "weights 44.9, gradients 29.9" in plan("sft", "--gpu=T4")


def test_8_bit_moments_are_proposed_last_and_only_if_nothing_exact_fits(plan):
    alone = ["sft", "cluster.gpus_per_node=1", "policy.max_seq_len=512"]
    assert "8bit" not in plan(*alone, "--gpu=105", "policy.offload.optimizer=false")
    *_, title, overrides = plan(*alone, "--gpu=88").splitlines()
    assert "moments in 8 bits" in title and "sft.optimizer=adamw_8bit" in overrides
    assert "It fits" in plan(*alone, "--gpu=88", *overrides.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sft", "--gpu=H7"], "--gpu: give one of"),
        (["sft", "--gpu=H100", "cluster.gpus_per_node=0"], "this run has no GPU"),
        (
            ["sft", "cluster.gpus_per_node=3", "policy.dtensor_cfg.tensor_parallel_size=3"],
            "neither a multiple nor a divisor of 3",
        ),
        (["grpo", "grpo={micro_batch_size: 1, gradient_accumulation_steps: 7}"], "global_batch_size (7) must divide"),
        (["kto", "kto.global_batch_size=1"], "must be at least 2"),
        (["sft", "sft.batch_unit=packs", "data.sampler=own.py:Sampler"], "cannot be used with sft.batch_unit=packs"),
    ],
)
def test_it_refuses_what_a_launch_would(plan, arguments, message):
    assert message in plan(*arguments, status=2)


def test_a_row_of_kto_is_planned_as_a_pair_unless_it_is_known_to_be_none(plan):
    options = ["kto.micro_batch_size=1", "policy.max_seq_len=1000"]
    assert "of 2,000 tokens" in plan("kto", *options)
    assert "of 1,000 tokens" in plan("kto", *options, "data.label_key=label")


def test_a_launch_says_when_it_may_not_fit(stage, caplog, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    train(stage("sft"))
    assert "`nemo-rl plan` proposes" in caplog.text


def test_the_doctor_names_what_is_missing_and_how_to_get_it(capsys, monkeypatch):
    real = doctor._version
    monkeypatch.setattr(
        doctor,
        "_version",
        lambda name: {"wandb": "", "transformer-engine": "", "tensorboard": "1.0"}.get(name, real(name)),
    )
    monkeypatch.setenv("COLUMNS", "1000")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"packages +ok +torch 2", printed)
    assert re.search(r"wandb +no +wandb is missing. Run `uv sync --inexact --extra wandb`", printed)
    assert re.search(r"tensorboard +no +tensorboard is 1.0, and must be", printed)
    assert re.search(r"Triton .*it has a C compiler and Python's headers", printed)
    assert re.search(r"transformer-engine +no .*`CPATH=.* uv sync --inexact --group transformer-engine`", printed)


def test_transformer_engine_is_a_group_that_all_extras_leaves_out():
    project = tomllib.loads(extras._PROJECT.read_text())
    assert extras._GROUPS.items() <= project["dependency-groups"].items()
    assert "transformer-engine" not in str(project["project"])


def test_outside_a_clone_an_extra_is_installed_by_its_packages_names(monkeypatch, tmp_path):
    monkeypatch.setattr(extras, "_PROJECT", tmp_path / "pyproject.toml")
    command = shlex.split(extras.how_to_install("wandb").split("`")[1])
    assert command[0] == sys.executable and command[-3:] == ["pip", "install", "wandb<1,>=0.32"]
