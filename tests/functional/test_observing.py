"""Logs, metrics, warnings and profiles of small real runs."""

import gzip
import json
import re
from statistics import fmean, pstdev

import pynvml
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from nemo_rl import UserError, train
from nemo_rl.cli import main
from nemo_rl.distributed.gpus import GPUS, identify
from nemo_rl.distributed.instruments import GpuMeter, GpuUse, Usage
from nemo_rl.runtime.observing.meter import Meter, gpu_metrics
from nemo_rl.tracking.health import Health
from tests.support.models import load_plain
from tests.support.runs import read_rows, write_rows


def test_the_log_file_has_what_the_terminal_shows_in_its_own_format(stage, capsys):
    config = stage("sft", "logger={console: false, log_file: logs/a.txt, format: '<%(levelname)s> %(message)s'}")
    train(config)
    assert capsys.readouterr().out == ""
    assert re.search(r"(?s)^<INFO> .*\n<INFO> step 2/2 \| loss", (config.log_dir / "logs/a.txt").read_text())
    with pytest.raises(UserError):
        train(stage("sft", "seed=1"))
    assert "ERROR - this run differs" in (config.log_dir / "training.log").read_text()


def test_the_level_and_the_debug_variable_choose_what_is_shown(stage, capsys, monkeypatch):
    config = stage("sft", "logger={level: warning, file: false, report: false}", "logger.wandb.name=idle")
    train(config)
    assert capsys.readouterr().out == "notice: logger.wandb has no effect: logger.wandb.enabled is false.\n"
    assert not [*config.log_dir.glob("*.log"), *config.log_dir.glob("*.html")]
    monkeypatch.setenv("NEMO_RL_DEBUG", "1")
    train(stage("sft", "sft.max_num_steps=3"))
    assert "debug: run policy train took" in capsys.readouterr().out
    assert main(["sft"]) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("override", ["logger.format=%(nope)s", "logger.log_file=metrics.jsonl", "logger.level=loud"])
def test_a_bad_logging_option_is_named(stage, override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        stage("sft", override)


def test_a_step_s_metrics_agree_with_its_rollouts_and_its_batch(toy):
    result = train(toy("profile={steps: [2], batches: true, memory: true}", "logger.peak_tflops=0.5"))
    row, rollouts = result.metrics[2], read_rows(result.log_dir / "rollouts/step_2.jsonl")
    assert [path.name for path in (result.log_dir / "profile").iterdir()] == ["step_2"]
    batch = load_file(result.log_dir / "profile/step_2/batch.safetensors")
    assert batch["reward"].tolist() == [rollout["reward"] for rollout in rollouts]
    groups = [{each["reward"] for each in rollouts if each["group"] == group} for group in range(3)]
    assert row["train/no_signal_groups"] == fmean(len(rewards) == 1 for rewards in groups)
    assert row["train/reward_std"] == pytest.approx(pstdev(rollout["reward"] for rollout in rollouts))
    assert row["train/entropy"] == pytest.approx(-float(batch["sampler_logprobs"][batch["trained"]].mean()))
    assert row["perf/tokens_per_second"] == pytest.approx(len(batch["tokens"]) / row["time/step"])
    assert row["perf/mfu"] == pytest.approx(row["perf/tflops_per_device"] / 0.5)
    assert 0.1 < row["perf/policy_memory_gib"] < 64
    trace = json.loads(gzip.decompress((result.log_dir / "profile/step_2/driver.trace.json.gz").read_bytes()))
    assert {"aten::mm", "[memory]", "run policy train"} <= {event.get("name") for event in trace["traceEvents"]}


def test_the_flops_are_those_that_torch_counts(stage, tmp_path, tiny_model, monkeypatch):
    policies = []

    def remember_the_policy(meter, policy, *rest, initialize=Meter.__init__):
        policies.append(policy)
        initialize(meter, policy, *rest)

    monkeypatch.setattr(Meter, "__init__", remember_the_policy)
    rows = write_rows(tmp_path / "text.jsonl", [{"text": "say 1 " * 6}])
    result = train(stage("sft", f"data.dataset_name={rows}", "sft.max_num_steps=1", "sft.global_batch_size=1"))
    row, model = result.metrics[1], load_plain(tiny_model())
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, row["train/tokens"] - 1, dtype=torch.int64)).logits.sum().backward()
    counts, tokens, config = counter.get_flop_counts()["Global"], row["train/tokens"] - 1, model.config
    attention = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * tokens * (tokens + 1) / 2
    seconds = policies[0].training_seconds
    assert 0 < seconds <= row["time/train"]
    assert row["perf/tflops_per_device"] * 1e12 * seconds == pytest.approx(counts[torch.ops.aten.mm] + attention)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("profile.ranks=[1]", "highest rank in this run is 0"), ("profile.tool=nsight", "this run has none")],
)
def test_a_profile_that_cannot_be_taken_is_refused(stage, overrides, message):
    with pytest.raises(UserError, match=message):
        train(stage("sft", "profile.steps=[1]", overrides))


def test_gpus_are_read_through_nvml_and_each_counts_once(monkeypatch):
    """The library is real, and its calls into the driver are stood in for."""
    answers = {
        "nvmlInit": None,
        "nvmlDeviceGetHandleByUUID": 0,
        "nvmlDeviceGetName": "NVIDIA H100 80GB HBM3",
        "nvmlDeviceGetPowerUsage": 250_000,
        "nvmlDeviceGetUtilizationRates": pynvml.c_nvmlUtilization_t(gpu=80),
        "nvmlDeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(used=3 << 30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    first, other = Usage("a", 0, 0, GpuMeter("GPU-1").read()), Usage("b", 0, 0, GpuUse("GPU-2", "", 0.2, 1 << 30, None))
    assert gpu_metrics([first, first, other]) == pytest.approx(
        {"gpu/utilization": 0.5, "gpu/memory_gib": 3, "gpu/watts": 250, "gpu/b/utilization": 0.2, "gpu/b/memory_gib": 1}
        | {"gpu/a/utilization": 0.8, "gpu/a/memory_gib": 3, "gpu/a/watts": 250}
    )
    names = {"NVIDIA H100 80GB HBM3": "H100", "NVIDIA A100-SXM4-40GB": "A100-40GB", "NVIDIA H100 PCIe": "H100-PCIe"}
    assert [identify(name) for name in [*names, "NVIDIA A10G"]] == [*map(GPUS.get, names.values()), None]


def with_reward(toy, tmp_path, body, *overrides):
    (tmp_path / "faulty.py").write_text(f"def reward(response):\n    return {body}\n")
    return toy(f"grpo.env.reward={tmp_path}/faulty.py:reward", "logger.level=INFO", *overrides)


def test_equal_rewards_and_cut_off_responses_are_warned_of(toy, tmp_path, capsys):
    train(with_reward(toy, tmp_path, "0", "grpo.max_num_steps=6", "generation.max_new_tokens=2"))
    printed = capsys.readouterr().out
    for title, key in [
        ("The rewards are all equal", "grpo.env.reward"),
        ("Most responses are cut off", "max_new_tokens"),
    ]:
        assert len(re.findall(f"WARNING: {title.upper()}. At step 5 .*{key}", printed)) == 1
        assert f"WARNING: {title} in 2 of the steps, up to the end" in printed


def test_a_collapse_of_the_entropy_is_warned_of(toy, tmp_path, capsys):
    fast = ["grpo.max_num_steps=30", "grpo.learning_rate=0.03", "grpo.num_generations_per_prompt=16"]
    train(with_reward(toy, tmp_path, "response.count('7')", *fast, "generation.max_new_tokens=3"))
    assert re.search("WARNING: THE ENTROPY HAS COLLAPSED.*grpo.kl_coeff", capsys.readouterr().out)


def test_a_spike_of_the_gradient_is_warned_of(stage, tmp_path, capsys):
    rows = [{"prompt": "say 1?", "response": "1 1 1"}] * 40 + [{"prompt": "say 1?", "response": "no"}]
    data = [f"data.dataset_name={write_rows(tmp_path / 'odd.jsonl', rows)}", "data.shuffle=false"]
    train(
        stage("sft", *data, "sft={global_batch_size: 1, max_num_steps: 41, learning_rate: 6e-3, lr_schedule: constant}")
    )
    assert re.search("WARNING: THE GRADIENT SPIKES. At step 41 .*sft.learning_rate", capsys.readouterr().out)


def test_a_warning_that_has_passed_no_longer_stands_and_is_news_when_it_returns():
    health, shares = Health("grpo", {}), [0.9] * 5 + [0.0] * 30 + [0.9] * 3
    news = [step for step, share in enumerate(shares, 1) if health.record({"step": step, "train/truncated": share})]
    assert news == [5, 38]
    health.record({"step": 39, "train/truncated": -9})
    assert health.resolved_warnings() == ["Resolved: most responses are cut off in 2 of the steps, last at step 38."]


def test_a_policy_that_is_learning_to_stop_gets_no_warning():
    health, shares = Health("grpo", {}), [0.86, 0.78, 0.55, 0.34, 0.38, 0.23]  # as in the quick start
    assert not any(health.record({"step": step, "train/truncated": share}) for step, share in enumerate(shares, 1))
