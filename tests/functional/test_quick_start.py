import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import read_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(folder, *arguments):
    subprocess.run([sys.executable, EXAMPLES / "run_grpo_math.py", f"logger.log_dir={folder}", *arguments], check=True)
    return read_rows(folder / "metrics.jsonl")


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
def test_the_quick_start_learns_and_no_warning_stands(tmp_path):
    rows = run_example(tmp_path)
    assert "up to the end" not in (tmp_path / "training.log").read_text()
    assert rows[-1]["val/accuracy"] - rows[0]["val/accuracy"] >= 0.25


@pytest.mark.slow
def test_the_quick_start_learns_from_stale_samples(tmp_path):
    rows = run_example(tmp_path, "grpo.max_staleness=2")
    assert max(row["train/staleness_max"] for row in rows[1:]) == 2
    assert rows[-1]["val/accuracy"] - rows[0]["val/accuracy"] >= 0.25
