"""The GPU benchmark's isolation of its parts, and its rehearsal, so that it is ready when a GPU is."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PARTS = """
import os, signal, subprocess, sys, time

def steps(job, library, seconds):
    job.report("steps", {"algorithm": "SFT", "library": library, "seconds per step": seconds})

def wrong(job):
    job.report("the sum", {"error": 0.5}, ok=False)

def raises(job):
    job.report("before", {"variable": os.environ["OWN"]})
    raise ValueError("out of cheese\\nand of biscuits")

def crashes(job):
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(job):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    job.report("child", {"pid": child.pid})
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    (tmp_path / "toy_parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


@pytest.fixture
def job(tmp_path):
    from gpu_parts.job import Job

    return Job(tmp_path / "out", tmp_path, rehearse=True)


def statuses(job):
    return {record["part"]: (record["status"], record["reason"]) for record in job.read("status")}


def test_a_part_that_goes_wrong_costs_only_itself(job):
    from gpu_parts.runner import Part, run_parts

    parts = [
        Part("theirs", "toy_parts:steps", 60, {"library": "TRL", "seconds": 6.0}),
        Part("missing", "a_missing_package:run", 60),
        Part("wrong", "toy_parts:wrong", 60),
        Part("raises", "toy_parts:raises", 60, env={"OWN": "set"}),
        Part("crashes", "toy_parts:crashes", 60),
        Part("hangs", "toy_parts:hangs", 3),
        Part("ours", "toy_parts:steps", 60, {"library": "nemo_rl", "seconds": 2.0}),
    ]
    assert not run_parts(parts, job, deadline=time.monotonic() + 600)
    assert statuses(job) == {
        "theirs": ("passed", ""),
        "missing": ("failed", "ModuleNotFoundError: No module named 'a_missing_package'"),
        "wrong": ("failed", "wrong: the sum"),
        "raises": ("failed", "ValueError: out of cheese"),
        "crashes": ("failed", "Killed"),
        "hangs": ("out of time", "ended after 3 s"),
        "ours": ("passed", ""),
    }
    results = {result["name"]: result["figures"] for result in job.read("result")}
    assert results["before"] == {"variable": "set"}
    child = results["child"]["pid"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "| SFT | nemo_rl | 2 |  |  |  |  | 3.00x |" in job.report_file.read_text()
    assert "and of biscuits" in job.log_file.read_text()


@pytest.mark.parametrize("as_time_allows", [False, True])
def test_the_budget_ends_a_part_and_starts_no_more(job, as_time_allows):
    from gpu_parts.runner import RESERVE_SECONDS, Part, run_parts

    parts = [Part(name, "toy_parts:hangs", 600, as_time_allows=as_time_allows) for name in ("first", "second")]
    assert run_parts(parts, job, deadline=time.monotonic() + RESERVE_SECONDS + 0.3) == as_time_allows
    assert statuses(job)["second"] == ("not started", "the budget was spent")


@pytest.mark.parametrize(
    ("kernel", "ok"),
    [
        pytest.param(lambda x: [x * x.sigmoid()], True, id="other rounding"),
        pytest.param(lambda x: [torch.nn.functional.gelu(x)], False, id="wrong output"),
        pytest.param(lambda x: [x * x.detach().sigmoid()], False, id="wrong gradient"),
        pytest.param(lambda x: [x * torch.nan], False, id="nan"),
    ],
)
def test_a_wrong_kernel_is_told_from_rounding(job, kernel, ok):
    from gpu_parts.kernels import compare

    job.folder.mkdir()
    compare(job, "silu", kernel, lambda x: [torch.nn.functional.silu(x)], [torch.linspace(-3, 3, 500).bfloat16()])
    assert [result["ok"] for result in job.read("result")] == [ok]


@pytest.mark.slow
@pytest.mark.liger
@pytest.mark.megatron
def test_the_rehearsal_passes_and_both_libraries_count_the_same_work(job):
    subprocess.run([sys.executable, BENCHMARKS / "gpu.py", "--rehearse", f"--output={job.folder}"], check=True)
    tokens = {
        each["part"]: each["figures"]["tokens per step"] for each in job.read("result") if each["name"] == "steps"
    }
    assert tokens["sft"] == tokens["megatron"] == tokens["sft-trl"] == tokens["sft-trl-fp32"]
    assert tokens["grpo"] == pytest.approx(tokens["grpo-trl"], rel=0.25)  # a response may draw its end early
    assert sorted(path.name for path in job.folder.iterdir()) == ["parts.log", "report.md", "results.jsonl"]
