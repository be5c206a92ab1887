"""Writes small runs with the `nemo_rl` that is first on the path, for later releases to open.

    PYTHONPATH=RELEASE:. python -P tests/released/write.py tests/released/format_N.tar.gz
    PYTHONPATH=RELEASE:. python -P tests/released/write.py tests/released/local/format_N.tar.gz
    PYTHONPATH=RELEASE:. python -P tests/released/write.py tests/released/grpo/format_N.tar.gz
    PYTHONPATH=RELEASE:. python -P tests/released/write.py tests/released/multimodal/format_N.tar.gz
    PYTHONPATH=RELEASE:. python -P tests/released/write.py tests/released/experts/format_N.tar.gz

The runs of the first start from the Hub, and those of the second from a local folder and from each other. The third
has one run of GRPO, the fourth has runs of Gemma 3 on text, and the fifth of Qwen3-MoE. Each run has two steps.
`expected.json` has what this release gives for a third: the loss of SFT,
and several metrics of GRPO.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import peft
import transformers

from nemo_rl import load_config, train
from tests.support.adapters import scaled_to, trained_adapter
from tests.support.hub import using_hub
from tests.support.models import VOCAB, load_plain, save_tiny_model, tiny_tokenizer
from tests.support.runs import REWARD, demonstrations, write_rows

RUNS = {
    "lora": ["policy.model_name=our/base", "policy.lora.rank=2"],
    "full_from_an_adapter": ["policy.model_name=our/adapter"],
    "lora_from_an_adapter": ["policy.model_name=our/adapter", "policy.lora.rank=2"],
}
MULTIMODAL_RUNS = {"full": ["policy.model_name=our/base"], "lora": RUNS["lora"]}
CHAIN = {"first": ["policy.model_name=base"], "second": ["policy.model_name=results/first", "policy.lora.rank=2"]}
PLAIN = ["policy.precision=fp32", "cluster.gpus_per_node=0", "logger.report=false", "logger.file=false"]
COMMON = ["data.dataset_name=rows.jsonl", "sft.global_batch_size=2", "sft.learning_rate=1e-2", *PLAIN]
GRPO = [
    *PLAIN,
    "policy.model_name=our/base",
    "data.dataset_name=rows.jsonl",
    "generation.max_new_tokens=6",
    "grpo.num_prompts_per_step=2",
    "grpo.num_generations_per_prompt=4",
    "grpo.learning_rate=1e-2",
    "grpo.kl_coeff=0.1",
    "grpo.env.reward=reward.py:reward",
    "grpo.env.num_workers=1",
]
GRPO_METRICS = ("train/reward", "train/loss", "train/kl", "train/grad_norm")


def write_inputs():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
    adapter = scaled_to(trained_adapter(load_plain(save_tiny_model("base", **sizes)), [[0, 2, 9, 3]], r=2), 50)
    adapter.peft_config["default"].base_model_name_or_path = "our/base"
    adapter.save_pretrained("adapter", save_embedding_layers=False)
    Path("adapter/README.md").unlink()
    write_rows(Path("rows.jsonl"), demonstrations(6))


def write_multimodal_inputs():
    text = dict(vocab_size=VOCAB, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
    text |= dict(num_attention_heads=2, num_key_value_heads=1)
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | dict(image_size=8), mm_tokens_per_image=4
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    write_rows(Path("rows.jsonl"), demonstrations(6))


def write_expert_inputs():
    sizes = dict(hidden_size=16, moe_intermediate_size=8, num_hidden_layers=1, head_dim=4)
    base = load_plain(save_tiny_model("base", "qwen3_moe", **sizes))
    options = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    adapter = peft.get_peft_model(base, options)  # on the experts and the router too
    adapter.peft_config["default"].base_model_name_or_path = "our/base"
    adapter.save_pretrained("adapter", save_embedding_layers=False)
    Path("adapter/README.md").unlink()
    write_rows(Path("rows.jsonl"), demonstrations(6))


def write_runs(runs):
    expected = {}
    for name, own in runs.items():
        train(load_config("sft", None, [*COMMON, *own, f"logger.log_dir={name}", "sft.max_num_steps=2"]))
        longer = train(load_config("sft", None, [*COMMON, *own, "logger.log_dir=longer", "sft.max_num_steps=3"]))
        expected[name] = longer.metrics[-1]["train/loss"]
        shutil.rmtree("longer")
    Path("expected.json").write_text(json.dumps(expected))


def write_chain():
    shutil.rmtree("adapter")
    for name, own in CHAIN.items():
        train(load_config("sft", None, [*COMMON, *own, f"name={name}", "sft.max_num_steps=2"]))
    longer = train(
        load_config("sft", None, [*COMMON, *CHAIN["second"], "logger.log_dir=longer", "sft.max_num_steps=3"])
    )
    shutil.rmtree("longer")
    Path("expected.json").write_text(json.dumps({"second": longer.metrics[-1]["train/loss"]}))


def write_grpo():
    shutil.rmtree("adapter")
    Path("reward.py").write_text(REWARD)
    train(load_config("grpo", None, [*GRPO, "logger.log_dir=grpo", "grpo.max_num_steps=2"]))
    longer = train(load_config("grpo", None, [*GRPO, "logger.log_dir=longer", "grpo.max_num_steps=3"]))
    shutil.rmtree("longer")
    shutil.rmtree("__pycache__", ignore_errors=True)  # compiled files hold their source's path
    Path("expected.json").write_text(json.dumps({name: longer.metrics[-1][name] for name in GRPO_METRICS}))


def main(archive):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("runs").mkdir()
        os.chdir("runs")
        repositories = {f"our/{name}": Path(name).absolute() for name in ("base", "adapter")}
        with using_hub(repositories, Path(scratch)):
            if archive.parent.name == "multimodal":
                write_multimodal_inputs()
            elif archive.parent.name == "experts":
                write_expert_inputs()
            else:
                write_inputs()
            if archive.parent.name == "local":
                write_chain()
            elif archive.parent.name == "grpo":
                write_grpo()
            else:
                write_runs(MULTIMODAL_RUNS if archive.parent.name == "multimodal" else RUNS)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
