"""Small real runs."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from nemo_rl import export

RECIPES = ["dapo", "dr_grpo", "gspo", "cispo", "sapo", "rloo", "reinforce_plus_plus", "remax"]
REWARD = "def reward(response):\n    return sum(character.isdigit() for character in response) / 6\n"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def toy_overrides(folder, model):
    """GRPO on a task that a random model can learn: say digits."""
    (folder / "reward.py").write_text(REWARD)
    train = write_rows(folder / "train.jsonl", [{"prompt": f"{i} + {i * i}?", "answer": i} for i in range(7)])
    val = write_rows(folder / "val.jsonl", [{"prompt": f"say {i}", "answer": i} for i in range(5)])
    return [
        f"policy.model_name={model}",
        "policy.precision=fp32",
        "cluster.gpus_per_node=0",
        f"data.dataset_name={train}",
        f"data.val_dataset_name={val}",
        "generation.max_new_tokens=6",
        "grpo.num_prompts_per_step=3",
        "grpo.num_generations_per_prompt=4",
        "grpo.max_num_steps=2",
        "grpo.learning_rate=1e-3",
        f"grpo.env.reward={folder}/reward.py:reward",
        "grpo.env.num_workers=1",
        f"logger.log_dir={folder}/run",
    ]


def say(role, content):
    return {"role": role, "content": content}


def demonstrations(count, start=0):
    return [{"prompt": f"say {i}?", "response": f"{i} " * (1 + i % 3) + "ok"} for i in range(start, start + count)]


def pairs(count, start=0):
    """Digits are preferred to letters."""
    rows = range(start, start + count)
    return [{"prompt": f"say {i}?", "chosen": str(7**i)[:5], "rejected": "nopqrst"[: 1 + i % 6]} for i in rows]


def labelled(count, start=0):
    """Digits are good and letters are bad, and two in three are good."""
    rows = enumerate(pairs(count, start))
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if i % 3 else "rejected"], "label": bool(i % 3)}
        for i, row in rows
    ]


def stage_overrides(algorithm, folder, model):
    if algorithm in ("grpo", "ppo", "distill"):
        overrides = [
            override.replace("grpo.", f"{algorithm}.", override.startswith("grpo."))
            for override in toy_overrides(folder, model)
        ]
        return [*overrides, f"logger.log_dir={folder}/{algorithm}"]
    rows = {"dpo": pairs, "rm": pairs, "kto": labelled}.get(algorithm, demonstrations)
    val = write_rows(folder / f"{algorithm}_val.jsonl", rows(5, start=20))
    common = [f"policy.model_name={model}", "policy.precision=fp32", "cluster.gpus_per_node=0"]
    common += [f"logger.log_dir={folder}/{algorithm}"]
    if algorithm == "eval":
        return [*common, f"eval.dataset_name={val}", "generation.max_new_tokens=6"]
    train = write_rows(folder / f"{algorithm}_train.jsonl", rows(11))
    sizes = [f"{algorithm}.{key}" for key in ("global_batch_size=4", "max_num_steps=2", "learning_rate=1e-3")]
    return [*common, f"data.dataset_name={train}", f"data.val_dataset_name={val}", *sizes]


def untimed(rows):
    return [
        {key: value for key, value in row.items() if not key.startswith(("time/", "perf/", "gpu/"))} for row in rows
    ]


def weights_of(checkpoint):
    folder = tempfile.mkdtemp(prefix="export_", dir=checkpoint.parent)
    return load_file(export(checkpoint, folder) / "model.safetensors")


def start_command(*arguments, prefix=(), env=None):
    """`nemo-rl` in a session of its own, as a terminal would start it."""
    command = [*prefix, Path(sys.executable).with_name("nemo-rl"), *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    )


def assert_same_run(actual, expected):
    assert untimed(actual.metrics) == untimed(expected.metrics)
    torch.testing.assert_close(weights_of(actual.checkpoint), weights_of(expected.checkpoint), rtol=0, atol=0)
