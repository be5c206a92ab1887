"""Whole runs in which sampling goes on beside training, or roles have workers of their own."""

import os
import re
import signal
import time
from collections import Counter

import openai
import pytest

from nemo_rl import train
from tests.support.runs import read_rows, start_command, toy_overrides, untimed, write_rows

# One task is scored only once a file appears, and each call leaves a trace.
GATED = """
import pathlib, time

def reward(response, answer):
    folder = pathlib.Path(__file__).parent
    if not (folder / "run/run.json").exists():  # the answers are being tried, before the run
        return 0
    (folder / f"asked_{answer}").touch()
    while answer == 2 and not (folder / "open").exists():
        time.sleep(0.05)
    return sum(character.isdigit() for character in response) / 6
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read_until(process, pattern):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if found := re.search(pattern, line):
            return found
    pytest.fail("".join(seen))


def test_a_slow_episode_is_waited_for_and_a_kill_loses_no_prompt(tmp_path, tiny_model, toy):
    base = toy_overrides(tmp_path, tiny_model())
    (tmp_path / "gated.py").write_text(GATED)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{i}?", "answer": i} for i in range(8)])
    options = [f"data.dataset_name={rows}", "data.val_dataset_name=null", "data.shuffle=false"]
    options += [f"grpo.env.reward={tmp_path}/gated.py:reward", "grpo.env.reward_timeout=600", "grpo.env.num_workers=3"]
    options += [
        "grpo.max_staleness=2",
        "grpo.max_num_steps=8",
        "grpo.num_prompts_per_step=1",
        "grpo.learning_rate=1e-4",
    ]
    options += ["grpo.num_generations_per_prompt=2", "checkpoint.save_freq=1"]
    process = start_command("grpo", *base, *options, "generation.endpoint={enabled: true, port: 0}")
    try:
        client = openai.OpenAI(base_url=read_until(process, r"served at (\S+)")[1], api_key="none")
        read_until(process, "step 2/8")
        wait_for(lambda: (tmp_path / "asked_4").exists())  # step 3 waits, with steps 4 and 5 sampled
        reply = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "1?"}])
        assert reply.system_fingerprint == "step_2"
        assert not (tmp_path / "asked_5").exists()
        assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    (tmp_path / "open").touch()
    result = train(toy(*options))
    steps = [read_rows(result.log_dir / f"rollouts/step_{step}.jsonl") for step in range(1, 9)]
    assert [Counter(row["answer"] for row in rows) for rows in steps] == [{answer: 2} for answer in range(8)]
    ages = [max(row["staleness"] for row in rows) for rows in steps]
    assert ages == [row["train/staleness_max"] for row in result.metrics]
    assert (ages[0], ages[2], max(ages)) == (0, 0, 2)
    assert any(abs(row["train/importance_weight"] - 1) > 1e-4 for row in result.metrics)
    for row in result.metrics:
        assert row["train/staleness_max"] or row["train/logprob_error"] < 1e-5
        assert 0 <= row["time/trainer_idle"] < row["time/step"] >= row["time/engine_idle"] >= 0


@pytest.mark.slow
def test_roles_on_workers_of_their_own_learn_what_they_do_together(stage, tmp_path):
    judge = train(stage("rm", "rm.max_num_steps=1")).checkpoint
    options = [f"grpo.env.reward=model:{judge}", "grpo.kl_coeff=0.1", "grpo.adam_eps=1e-3"]
    together = train(stage("grpo", *options, f"logger.log_dir={tmp_path}/together"))
    options += [f"{key}.cluster.workers_per_node=1" for key in ("generation", "grpo.reference", "grpo.env")]
    apart = train(stage("grpo", *options, "generation.sync_bucket_mib=0.02"))
    for ours, theirs in zip(untimed(apart.metrics), untimed(together.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
