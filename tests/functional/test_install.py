"""The quick start, from a fresh environment and outside the clone. A git URL gives the last commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize(("installer", "version"), [("pip", "3.11"), ("uv", "3.12")])
def test_an_install_runs_the_quick_start(tmp_path, installer, version, source):
    def run(*command, fails=False):
        env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
        done = subprocess.run(command, cwd=tmp_path, env=env, check=False, stderr=subprocess.PIPE, text=True)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr

    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir=.", ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(*UV, "venv", f"--python={version}", *["--seed"] * (installer == "pip"), "env")
    run(*(["env/bin/pip", "install"] if installer == "pip" else [*UV, "pip", "install", "--python=env"]), package)
    shutil.copy(ROOT / "examples/configs/grpo_math.yaml", tmp_path)
    quick_start = "env/bin/nemo-rl", "grpo", "--config", "grpo_math.yaml", "logger.log_dir=run"

    assert "pip install 'wandb" in run(*quick_start, "logger.wandb.enabled=true", fails=True)
    run(*quick_start, "grpo.max_num_steps=2", "data.val_max_samples=16")
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 2 and "val/accuracy" in last
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "run/model/model.safetensors").exists()
    shutil.rmtree(tmp_path / "env")  # 6 GB
