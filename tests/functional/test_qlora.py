"""QLoRA, against transformers, peft and bitsandbytes on their own."""

import json
import math
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_rl import evaluate, export, load_config, train
from nemo_rl.algorithms.sft import NegativeLogLikelihood
from nemo_rl.batch import Batch
from nemo_rl.cli import main
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.errors import UserError
from nemo_rl.models.adapted_layers import add_trained_adapter
from nemo_rl.models.four_bit.layers import blank_four_bit_model
from nemo_rl.models.four_bit.linear import FourBitLinear
from nemo_rl.models.four_bit.tensors import NF4
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.models.weights import four_bit_formats, initial_weights
from tests.support.engines import PROMPTS, assert_plain, engines, generate
from tests.support.models import load_plain, tiny_tokenizer
from tests.support.policies import (
    PLAIN_LOSS,
    Site,
    layout_of,
    make_policy,
    make_samples,
    plain_name,
    plain_pass,
    saved,
    start_workers,
)
from tests.support.runs import read_rows, stage_overrides, weights_of

pytestmark = pytest.mark.bitsandbytes

LORA = LoraConfig(rank=4, alpha=8, load_in_4bit=True)
QLORA = "policy.lora={rank: 4, load_in_4bit: true}"
QUIET = "logger={console: false, report: false}"
NOTE = "quantization_config.json"
# Files in the precision of the run. transformers would round others to it before it quantises them, and we do not.
STORED = {"fp32": "float32", "bf16": "bfloat16"}
TOKENS = torch.tensor([[0, 2, *range(7, 30), 3]])
PUBLISHED = {
    "nf4": dict(bnb_4bit_quant_type="nf4"),
    "fp4, nested": dict(bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=True),
    "nested, with skipped layers": dict(  # as Unsloth's are
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    ),
    "stored as bf16, with the head": dict(bnb_4bit_quant_storage="bfloat16", llm_int8_skip_modules=[]),
}


def load_with_bitsandbytes(folder, dtype=torch.float32, **arguments):
    """With `arguments` it is quantised as it loads, and without them its files are."""
    options = dict(dtype=dtype, attn_implementation="eager", use_kernels=False, device_map="cpu")
    if arguments:
        arguments = dict(load_in_4bit=True, bnb_4bit_compute_dtype=dtype) | arguments
        options["quantization_config"] = transformers.BitsAndBytesConfig(**arguments)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    for module in model.modules():  # or on some CPUs its inference would round the inputs and the scales to bf16
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def save_in_4_bits(source, folder, **arguments):
    load_with_bitsandbytes(source, **arguments).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def peft_model(recipe, dtype=torch.float32):
    """peft's QLoRA, with the adapter that ours starts with."""
    base = load_with_bitsandbytes(recipe.name, dtype, bnb_4bit_quant_type="nf4")
    base.lm_head.register_forward_hook(lambda _, inputs, logits: logits.float())  # as transformers' own loss does
    model = peft.get_peft_model(base, peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules="all-linear"))
    initial = Lora(recipe, load_plain(recipe.name)).initial()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(initial[plain_name(name)].whole())
    return model.eval()


@torch.no_grad()
def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-5)


@contextmanager
def layers_that_run():
    """Yield a set that gets each 4-bit layer that computes something in this process."""
    layers = set()
    matrix = FourBitLinear.matrix
    with patch.object(FourBitLinear, "matrix", lambda layer, dtype: layers.add(layer) or matrix(layer, dtype)):
        yield layers


def assert_steps_are_peft_s(site, recipe, folder, precision="fp32", **settings):
    is_exact = precision == "fp32"
    model = peft_model(recipe, torch.float32 if is_exact else torch.bfloat16)
    trained = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    # The first moment is the last gradient, and with a large epsilon, noise in a small gradient stays small.
    adam = OptimizerSpec(betas=(0.0, 0.999), eps=1e-2)
    optimizer = torch.optim.AdamW(trained.values(), 0.02, adam.betas, adam.eps, weight_decay=0)
    policy = make_policy(site, recipe, optimizer=adam, precision=precision, **settings)
    for step in range(3):
        samples = make_samples(step)
        optimizer.zero_grad()
        _, logprobs, _ = plain_pass(model, samples, PLAIN_LOSS)
        loss = -logprobs.mean()  # a clipped loss would turn bf16's noise into jumps of the gradient
        loss.backward()
        optimizer.step()
        metrics = policy.train(Batch.from_samples(samples), NegativeLogLikelihood(), 0.02)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5 if is_exact else 5e-3)
        gradients = saved(policy, folder / str(step), model, "optimizer", "exp_avg.")
        actual = torch.cat([gradients[name].flatten() for name in trained])
        expected = torch.cat([weight.grad.flatten() for weight in trained.values()])
        assert (actual - expected).norm() < (1e-4 if is_exact else 5e-2) * expected.norm()


@pytest.fixture
def alone():
    with start_workers(1, "dtensor") as workers:
        yield Site(workers, DTensorConfig())


@pytest.mark.parametrize(("family", "precision"), [("qwen2", "fp32"), ("qwen2", "bf16"), ("gpt2", "fp32")])
def test_losses_and_gradients_are_those_of_peft_with_bitsandbytes(alone, tiny_model, tmp_path, family, precision):
    recipe = Recipe(tiny_model(family, distinct=True, dtype=STORED[precision]), lora=LORA)
    assert_steps_are_peft_s(alone, recipe, tmp_path, precision, gradient_checkpointing=family == "gpt2")


@pytest.fixture(scope="class")
def two_workers():
    with start_workers(2, "dtensor") as workers:
        yield workers


@pytest.mark.slow
class TestOnTwoWorkers:
    @pytest.mark.parametrize(
        ("options", "precision"),
        [({}, "fp32"), ({}, "bf16"), ({"fsdp_size": 1}, "fp32"), ({"cp": 2}, "fp32"), ({"pp": 2}, "fp32")],
    )
    def test_the_layout_changes_nothing(self, two_workers, tiny_model, tmp_path, options, precision):
        recipe = Recipe(tiny_model("qwen2", distinct=True, dtype=STORED[precision]), lora=LORA)
        assert_steps_are_peft_s(Site(two_workers, layout_of("dtensor", **options)), recipe, tmp_path, precision)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba", "gemma3", "qwen3_5", "lfm2"])
def test_other_families_train_and_sample_the_model_that_is_exported(stage, tiny_model, family_model, tmp_path, family):
    folder = tiny_model(family) if family == "mamba" else family_model(family)
    adapted = ["policy.lora.target_modules=[in_proj]"] if family == "mamba" else []  # it reads others' weights itself
    run = train(stage("sft", f"policy.model_name={folder}", QLORA, QUIET, *adapted))
    merged = export(run.checkpoint, tmp_path / "merged")
    recipe = Recipe(str(run.checkpoint), keeps_4bit=True)
    with start_workers(1, "dtensor") as workers, engines("builtin", recipe.name, recipe=recipe) as rig:
        policy = make_policy(Site(workers, DTensorConfig()), recipe, optimizer=None)
        WeightSync(policy, rig.generation, 1 << 20).publish(0)
        with layers_that_run() as layers:
            assert_plain(load_plain(merged), PROMPTS[1:3], generate(rig.generation, PROMPTS[1:3]))
    assert layers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    arguments = json.loads((export(run.checkpoint, tmp_path / "adapter", adapter=True) / NOTE).read_text())
    base = kind.from_pretrained(folder, quantization_config=transformers.BitsAndBytesConfig(**arguments))
    base.save_pretrained(tmp_path / "published")
    ours = initial_weights(Recipe(folder, lora=LORA))
    for name, weight in initial_weights(Recipe(str(tmp_path / "published"))).items():
        assert torch.equal(weight.whole().float(), ours[name].whole().float()), name


def test_any_part_of_a_weight_is_bitsandbytes_own(tiny_model):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = tiny_model(hidden_size=36, intermediate_size=51)  # so blocks cross rows, and the last is cut short
    name = "model.layers.0.mlp.down_proj.weight"
    expected = dequantize_4bit(*quantize_4bit(load_plain(folder).get_parameter(name).data.flatten(), quant_type="nf4"))
    weight = initial_weights(Recipe(folder, lora=LORA))[name]
    for box in [(slice(0, 36), slice(0, 51)), (slice(5, 9), slice(7, 20)), (slice(35, 36), slice(50, 51))]:
        assert torch.equal(weight.read(box), expected.view(36, 51)[box])


def test_the_backward_pass_keeps_no_weight(tiny_model):
    name = "model.layers.0.mlp.up_proj"
    model = blank_four_bit_model(Recipe(tiny_model()).config(), {name: NF4}, torch.float32, torch.device("cpu"))
    add_trained_adapter(model, name, rank=2, scaling=1.0, dropout=0.0)
    layer = model.get_submodule(name).requires_grad_()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        layer(torch.zeros(3, layer.in_features, requires_grad=True))
    assert 0 < max(sizes) <= 3 * layer.in_features


@pytest.mark.parametrize(("family", "kind"), [*(("qwen2", kind) for kind in PUBLISHED), ("gpt2", "nf4")])
def test_files_in_4_bits_keep_their_codes(alone, tiny_model, tmp_path, family, kind):
    folder = save_in_4_bits(tiny_model(family, distinct=True), tmp_path, **PUBLISHED[kind])
    stored = load_file(tmp_path / "model.safetensors")
    recipe = Recipe(folder, lora=LORA)
    weights = initial_weights(recipe)
    layers = four_bit_formats(recipe)
    assert set(layers) == {key.removesuffix(".weight.absmax") for key in stored if ".weight.absmax" in key} - {
        "lm_head"
    }
    for layer in layers:
        codes = stored[f"{layer}.weight"].flatten().view(torch.uint8)
        assert torch.equal(weights[f"{layer}.weight"].codes.whole().flatten(), codes)

    samples = make_samples()
    with torch.no_grad():
        _, expected, _ = plain_pass(load_with_bitsandbytes(folder), samples, PLAIN_LOSS)
    batch = Batch.from_samples(samples)
    for held in (recipe, Recipe(folder)):  # in 4 bits, and dequantised
        logprobs = make_policy(alone, held).forward(batch, "logprobs")["logprobs"]
        torch.testing.assert_close(logprobs[batch["trained"]], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("part", ["absmax", "quant_state.bitsandbytes__nf4"])
def test_files_that_lack_a_part_are_refused(tiny_model, tmp_path, part):
    save_in_4_bits(tiny_model(), tmp_path, **PUBLISHED["nf4"])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors[f"model.layers.1.mlp.up_proj.weight.{part}"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"policy\.model_name: .* have no .* quantised model\.layers\.1\.mlp\.up_proj"):
        initial_weights(Recipe(str(tmp_path)))


@pytest.mark.parametrize(
    ("backend", "holds_4bit"),
    [("builtin", True), ("builtin", False), pytest.param("vllm", False, marks=[pytest.mark.vllm, pytest.mark.slow])],
)
def test_an_engine_samples_from_the_trained_model(alone, tiny_model, tmp_path, backend, holds_4bit):
    recipe = Recipe(tiny_model("qwen2", distinct=True), lora=LORA)
    policy = make_policy(alone, recipe)
    model = peft_model(recipe)
    with (
        patch.object(BuiltinEngine, "holds_4bit", holds_4bit),
        engines(backend, recipe.name, recipe=recipe, in_process=True) as rig,
    ):
        sync = WeightSync(policy, rig.generation, 1 << 12)  # some buckets end between codes and their scales
        for version in range(2):
            policy.train(Batch.from_samples(make_samples()), PLAIN_LOSS, 1e-2)
            adapter = saved(policy, tmp_path / str(version), model, "weights")
            for name, weight in model.named_parameters():
                if weight.requires_grad:
                    weight.data.copy_(adapter[plain_name(name)])
            sync.publish(version)
            with layers_that_run() as layers:
                assert_plain(model, PROMPTS, generate(rig.generation, PROMPTS))
            assert len(layers) == (14 if holds_4bit else 0)


@pytest.fixture(scope="module")
def sft_run(tmp_path_factory, tiny_model):
    overrides = stage_overrides("sft", tmp_path_factory.mktemp("qlora"), tiny_model())
    return train(load_config("sft", None, [*overrides, QLORA, QUIET, "sft.learning_rate=1e-2"]))


def trained_by_peft(run, base, folder):
    """The model that a run trained, as the manual says to load its adapter."""
    adapter = export(run.checkpoint, folder, adapter=True)
    arguments = json.loads((adapter / NOTE).read_text())
    return peft.PeftModel.from_pretrained(load_with_bitsandbytes(base, **arguments), adapter)


def test_a_resumed_run_is_the_unbroken_one(sft_run, stage):
    options = QLORA, QUIET, "sft.learning_rate=1e-2"
    train(stage("sft", *options, "sft.max_num_steps=1"))
    resumed = train(stage("sft", *options))
    assert resumed.metrics[-1]["train/loss"] == sft_run.metrics[-1]["train/loss"]
    torch.testing.assert_close(weights_of(resumed.checkpoint), weights_of(sft_run.checkpoint), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"policy\.lora\.load_in_4bit: True -> False"):
        train(stage("sft", *options, "policy.lora.load_in_4bit=false"))


def test_both_exports_are_the_trained_model(sft_run, tiny_model, stage, tmp_path):
    trained = trained_by_peft(sft_run, tiny_model(), tmp_path / "adapter")
    merged = export(sft_run.checkpoint, tmp_path / "merged")
    assert_same_logits(load_plain(merged), trained)

    expected = sft_run.metrics[-1]["val/loss"]
    for name, is_in_4_bits in [(merged, False), (tmp_path / "adapter", True), (sft_run.log_dir, True)]:
        shutil.rmtree(tmp_path / "sft", ignore_errors=True)
        still = "sft={learning_rate: 0, max_num_steps: 1, val_at_start: false}"
        with layers_that_run() as layers:
            later = train(stage("sft", f"policy.model_name={name}", "policy.lora.rank=2", still, QUIET))
        assert later.metrics[-1]["val/loss"] == pytest.approx(expected, abs=1e-5)
        assert bool(layers) == is_in_4_bits
    assert_same_logits(trained_by_peft(later, tiny_model(), tmp_path / "two_stages"), trained)


@pytest.mark.slow
def test_all_weights_can_be_trained_on_top(sft_run, stage, tmp_path):
    later = train(stage("dpo", f"policy.model_name={sft_run.log_dir}", "dpo.learning_rate=0", QUIET))
    assert later.metrics[-1]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    before = export(sft_run.checkpoint, tmp_path / "before")
    assert_same_logits(load_plain(export(later.checkpoint, tmp_path / "after")), load_plain(before))


@pytest.mark.slow
def test_an_adapter_on_changed_weights_comes_with_its_base(stage, tiny_model, tmp_path):
    options = peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, target_modules=["q_proj"])
    peft.get_peft_model(load_plain(tiny_model()), options).save_pretrained(tmp_path / "dora")
    run = train(stage("sft", f"policy.model_name={tmp_path}/dora", QLORA, QUIET))
    adapter = export(run.checkpoint, tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(load_plain(adapter / "base_model"), adapter)
    assert_same_logits(adapted, load_plain(export(run.checkpoint, tmp_path / "merged")))


@pytest.mark.slow
def test_a_loaded_qlora_model_trains_in_4_bits(tiny_model, tmp_path):
    base = load_with_bitsandbytes(tiny_model(), **PUBLISHED["fp4, nested"])
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).eval()
    overrides = dict(each.split("=", 1) for each in stage_overrides("sft", tmp_path, tiny_model()))
    overrides = {key: json.loads(value) if value.isdigit() else value for key, value in overrides.items()}
    with layers_that_run() as layers:
        run = train(load_config("sft", None, overrides | {"policy.model_name": model, "sft.learning_rate": 0.0}))
    assert len(layers) == 14
    assert_same_logits(load_plain(export(run.checkpoint, tmp_path / "merged")), model)


@pytest.mark.slow_except("grpo")
@pytest.mark.parametrize("algorithm", ["dpo", "rm", "grpo", "ppo", "distill"])
def test_every_algorithm_does_what_lora_does_on_the_dequantised_base(stage, tiny_model, tmp_path, algorithm):
    model = load_plain(tiny_model())
    for name, weight in initial_weights(Recipe(tiny_model(), lora=LORA)).items():
        model.get_parameter(name).data.copy_(weight.whole())
    model.save_pretrained(tmp_path / "dequantised")
    tiny_tokenizer().save_pretrained(tmp_path / "dequantised")
    own = {
        "grpo": ["grpo.kl_coeff=0.1"],
        "ppo": ["ppo.kl_coeff=0.1", "ppo.reference.refresh=1", "ppo.critic.lora.rank=2"],
        "distill": [f"distill.teacher.model_name={tiny_model(seed=1)}"],
    }
    common = [QUIET, "policy.lora.rank=4", *own.get(algorithm, [])]
    critic = ["ppo.critic.lora.load_in_4bit=true"] if algorithm == "ppo" else []
    with layers_that_run() as layers:
        actual = train(stage(algorithm, *common, QLORA, *critic))
    assert len(layers) >= 14 * (3 if critic else 1)
    plain = f"policy.model_name={tmp_path}/dequantised", f"logger.log_dir={tmp_path}/plain"
    expected = train(stage(algorithm, *common, *plain))
    for ours, theirs in zip(actual.metrics[-2:], expected.metrics[-2:], strict=True):
        names = [name for name in theirs if name.endswith(("loss", "grad_norm", "reward", "kl"))]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-3, abs=1e-5)


def test_an_evaluation_holds_a_qlora_run_in_4_bits(sft_run, stage, tmp_path):
    def responses(name):
        folder = tmp_path / f"eval_{Path(name).name}"
        evaluate(stage("eval", f"policy.model_name={name}", f"logger.log_dir={folder}", "eval.metrics=[exact_match]"))
        return [row["response"] for file in folder.rglob("*.jsonl") for row in read_rows(file) if "response" in row]

    with layers_that_run() as layers:
        actual = responses(sft_run.log_dir)
    assert len(layers) == 14
    assert actual and actual == responses(export(sft_run.checkpoint, tmp_path / "merged"))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", ["policy.megatron_cfg.enabled=true"], "Megatron has no 4-bit layers"),
        (
            "llama",
            ["cluster.workers_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2"],
            "cannot be split",
        ),
        ("llama", ["policy.dtensor_cfg.cpu_offload=true"], "cpu_offload=false"),
        ("qwen3_moe", [], "stacked experts"),
    ],
)
def test_what_cannot_be_held_in_4_bits_is_refused(stage, tiny_model, family, options, message):
    with pytest.raises(UserError, match=rf"policy\.lora\.load_in_4bit: .*{message}"):
        train(stage("sft", f"policy.model_name={tiny_model(family)}", QLORA, *options))


@pytest.mark.slow
@pytest.mark.parametrize("is_published", [False, True])
def test_a_rehearsal_passes(tiny_model, tmp_path, capsys, is_published):
    model = tiny_model()
    if is_published:
        model = save_in_4_bits(model, tmp_path / "model", **PUBLISHED["fp4, nested"])
    overrides = stage_overrides("grpo", tmp_path, model)
    with layers_that_run() as layers:
        status = main(["rehearse", "grpo", *overrides, QLORA, "grpo.kl_coeff=0.1"])
    printed = "".join(capsys.readouterr())
    assert status == 0 and layers and "is not quantised" not in printed, printed


QWEN = dict(num_hidden_layers=28, hidden_size=3584, intermediate_size=18944, num_attention_heads=28, vocab_size=152064)
MODELS = {
    "qwen2": QWEN | dict(num_key_value_heads=4),
    "mistral": dict(vocab_size=32768, sliding_window=None),
    "llama": dict(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192),
}


@pytest.fixture
def plan(tmp_path, capsys):
    """What `nemo-rl plan` prints for the example recipe, with a model of published sizes, on a card of 24 GB."""

    def run(family, *overrides, **changes):
        transformers.AutoConfig.for_model(family, **MODELS[family], **changes).save_pretrained(tmp_path)
        recipe = Path(__file__).parents[2] / "examples/configs/grpo_math_7B_qlora.yaml"
        card = f"--gpu={24e9 / 2**30}"
        assert main(["plan", "grpo", f"--config={recipe}", card, f"policy.model_name={tmp_path}", *overrides]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", MODELS)
def test_grpo_on_a_7b_model_fits_24_gb(plan, family):
    printed = plan(family)
    assert "It fits" in printed and "samples of 4,096 tokens" in printed
    if family == "qwen2":  # 6.53e9 weights at 4.5 bits, 1.09e9 at 2 bytes, and an adapter of 0.04e9 at 6
        assert re.search(r"training the policy .* weights 5\.7", printed)


@pytest.mark.parametrize(
    "skipped",
    [
        ["model.layers.1.mlp"],
        ["lm_head", "language_model.model.layers.1.mlp", "vision_tower.vision_model.encoder.layers.2.mlp"],
    ],
)
def test_the_plan_counts_the_layers_that_files_leave_unquantised(plan, skipped):
    settings = dict(quant_method="bitsandbytes", load_in_4bit=True, llm_int8_skip_modules=skipped)
    assert "6.32B of them in 4 bits" in plan("qwen2", "policy.lora.load_in_4bit=false", quantization_config=settings)


@pytest.mark.slow
def test_the_plan_counts_16_bits_for_vllm(plan):
    printed = plan("qwen2", "generation={backend: vllm, offload: true}", "--gpu=80")
    assert re.search(r"sending weights .* engine weights 14\.3", printed)


@pytest.mark.slow
def test_qlora_is_proposed_where_lora_does_not_fit(plan):
    without = "policy.lora={rank: 0, load_in_4bit: false}", "--gpu=16"
    printed = plan("qwen2", *without)
    assert "With LoRA" not in printed
    (overrides,) = re.findall(r"With QLoRA.*\n  (.*)", printed)
    assert "It fits" in plan("qwen2", *without, *overrides.split())
