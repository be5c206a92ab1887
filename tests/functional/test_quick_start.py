import json
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_rl.cpu_kernels import vllm_settings
from tests.support.runs import read_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(folder, *arguments):
    subprocess.run([sys.executable, EXAMPLES / "run_grpo_math.py", f"logger.log_dir={folder}", *arguments], check=True)
    return read_rows(folder / "metrics.jsonl")


@pytest.mark.slow
def test_the_gpu_recipe_runs_on_a_cpu_with_a_real_model(tmp_path, public_data):
    before, step = run_example(
        tmp_path,
        f"--config={EXAMPLES}/configs/grpo_math_1B.yaml",
        *["policy.model_name=HuggingFaceTB/SmolLM2-135M-Instruct", "policy.precision=fp32"],
        *["cluster.gpus_per_node=0", "generation.backend=builtin", f"data.dataset_name={public_data}/gsm8k"],
        *["generation.max_new_tokens=16", "grpo.num_prompts_per_step=2", "grpo.num_generations_per_prompt=4"],
        *["grpo.max_num_steps=1", "grpo.val_batches=1"],
    )
    assert before["val/count"] == step["val/count"] == 2
    assert step["train/logprob_error"] < 1e-4
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("rank", [0, 16], ids=["full", "lora"])
def test_the_gpu_recipe_runs_on_ray_and_vllm_in_bf16(tmp_path, public_data, monkeypatch, rank):
    for name, value in vllm_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    before, *steps = run_example(
        tmp_path,
        f"--config={EXAMPLES}/configs/grpo_math_1B.yaml",
        *["policy.model_name=HuggingFaceTB/SmolLM2-135M-Instruct", "policy.precision=bf16", f"policy.lora.rank={rank}"],
        *["cluster.gpus_per_node=0", f"data.dataset_name={public_data}/gsm8k"],
        f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}",
        *["generation.max_new_tokens=48", "grpo.num_prompts_per_step=2", "grpo.num_generations_per_prompt=4"],
        *["grpo.max_num_steps=3", "grpo.val_batches=1", "grpo.env.num_workers=1", "grpo.warmup_steps=0"],
        # This model solves hardly any problem, so the entropy bonus has to move it, or no sync would be tested.
        *["grpo.entropy_coeff=0.1", f"grpo.learning_rate={1e-3 if rank else 1.5e-4}"],
    )
    assert before["val/count"] == steps[-1]["val/count"] == 2
    assert steps[-1]["train/kl"] > 0.05
    assert max(row["train/logprob_error"] for row in steps) < 0.06
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.slow
def test_the_quick_start_learns_and_no_warning_stands(tmp_path):
    rows = run_example(tmp_path)
    assert "up to the end" not in (tmp_path / "training.log").read_text()
    assert rows[-1]["val/accuracy"] - rows[0]["val/accuracy"] >= 0.25


@pytest.mark.slow
def test_the_quick_start_learns_from_stale_samples(tmp_path):
    rows = run_example(tmp_path, "grpo.max_staleness=2")
    assert max(row["train/staleness_max"] for row in rows[1:]) == 2
    assert rows[-1]["val/accuracy"] - rows[0]["val/accuracy"] >= 0.25
