"""The manual's code blocks, and a reader who types them in."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
import yaml

import nemo_rl
from nemo_rl import RunConfig, load_config
from nemo_rl.cli import main
from tests.support.runs import read_rows
from tests.support.scripted import byte_template

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
_HEADING_OR_BLOCK = re.compile(r"(?ms)^#+ ([^\n]*)|(?:`([\w.-]+\.\w+)`:\n\n)?^```(\w*)\n(.*?)^```")


@dataclass(frozen=True)
class Block:
    page: str
    anchor: str  # of the heading above it
    file: str | None  # which the sentence before it names, if that ends like "... as `my.yaml`:"
    language: str
    text: str

    @property
    def address(self):
        return f"{self.page}#{self.anchor}"

    @property
    def commands(self):
        lines = self.text.replace("\\\n", "").splitlines()
        return {"bash": lines, "console": [line[2:] for line in lines if line.startswith("$ ")]}.get(self.language, [])


def _blocks_of(page):
    anchor = ""
    for match in _HEADING_OR_BLOCK.finditer(page.read_text(encoding="utf-8")):
        if match[1]:
            anchor = re.sub(r"[^\w -]", "", match[1]).lower().replace(" ", "-")
        else:
            yield Block(page.name, anchor, *match.group(2, 3, 4))


BLOCKS = [block for page in PAGES.values() for block in _blocks_of(page)]


def save_guesser(folder):
    """A tiny model that can read any text, and answers with a number from 60 to 79: some sums come out right."""
    torch.manual_seed(0)
    tokenizer = byte_template("chatml").tokenizer
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=1)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    config = transformers.LlamaConfig(**sizes, **ids, max_position_embeddings=4096, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    replies = torch.tensor([tokenizer.encode(f"assistant\n{number}<|im_end|>") for number in range(60, 80)])
    # Without clipping and prompts of several lengths, whether it learns turns on how the CPU rounds.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for prompt_length in [4, 32, 128] * 30:
        tokens = torch.cat([torch.randint(256, (20, prompt_length)), replies], 1)
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 3, -100)
        model(tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class Run:
    config: RunConfig
    done_before: int  # steps

    @property
    def folder(self):
        return self.config.log_dir

    @property
    def metrics(self):
        path = self.folder / "metrics.jsonl"
        return read_rows(path) if path.exists() else []

    @property
    def steps(self):
        return [row for row in self.metrics if row["step"]]

    @property
    def rollouts(self):
        return [row for step in self.steps for row in read_rows(self.folder / f"rollouts/step_{step['step']}.jsonl")]

    @property
    def log(self):
        return (self.folder / "training.log").read_text()

    def column(self, key):
        return [row[key] for row in self.steps]

    def check(self):
        if self.config.only_generates:  # which leaves no folder
            return
        assert not re.search("(?<!vllm_cfg) has no effect", self.log), self.log  # on a CPU, `auto` is not vLLM
        if self.config.algorithm == "eval":
            assert self.metrics[0]["val/count"] > 0
        else:
            assert self.column("step") == list(range(1, self.done_before + 3)), self.log
            assert torch.tensor(self.column("train/loss") + self.column("train/grad_norm")).isfinite().all()


class Reader:
    """Follows blocks in the working folder. Every run takes two small steps, and must give no option a notice."""

    def __init__(self, blocks, capsys):
        self.blocks, self._capsys = blocks, capsys

    def follow(self, *overrides, swaps=None):
        """Return the runs that the blocks make, each with these overrides too.

        A block that names no file is a fragment. Python is run, and added to `parts.py`. YAML is saved on top of
        `my.yaml`, and named after its heading, as rows are.
        """
        runs = []
        for block in self.blocks:
            text = _swapped(block.text, swaps)
            if block.file:
                Path(block.file).write_text(text)
            elif block.language == "python":
                with Path("parts.py").open("a") as parts:
                    parts.write(text)
                runs += self._watch(overrides, exec, text, {})
            elif block.language in ("yaml", "jsonl"):
                base = "defaults: my.yaml\n" * (block.language == "yaml" and "defaults:" not in text)
                Path(f"{block.anchor}.{block.language}").write_text(base + text)
            else:
                assert block.commands, f"{block.address}: what is a reader to do with {block.language!r}?"
                for command in block.commands:
                    runs += self._watch(overrides, _type, _swapped(command, swaps))
            if block.language == "console":
                shown = [line for line in text.splitlines() if not line.startswith("$ ")]
                assert "".join(self._capsys.readouterr()).splitlines()[-len(shown) :] == shown
        return runs

    def run(self, command):
        (run,) = self._watch((), _type, command)
        return run

    def _watch(self, more, function, *arguments):
        runs = []

        def load_small(algorithm, path=None, overrides=()):
            written = load_config(algorithm, path, overrides)  # so that our overrides cannot hide a mistake
            done = len(Run(written, 0).steps)
            ours = [*_small(written, done + 2), *more]
            if isinstance(overrides, dict):
                both = overrides | {key: yaml.safe_load(text) for key, text in (each.split("=", 1) for each in ours)}
            else:
                both = [*overrides, *ours]
            runs.append(Run(load_config(algorithm, path, both), done))
            return runs[-1].config

        with patch.object(nemo_rl, "load_config", load_small):
            function(*arguments)
        for run in runs:
            run.check()
        return runs


def _swapped(text, swaps):
    for old, new in (swaps or {}).items():
        text = text.replace(old, new)
    return text


def _small(config, steps):
    name, data, section = config.algorithm, config.data, getattr(config, config.algorithm)
    env = getattr(section, "env", None)
    trains, samples = name != "eval", env is not None and (name != "eval" or config.eval_parts.responses)
    calls_a_reward = samples and env.reward and "model:" not in env.reward and "accuracy" in config.eval.metrics
    wanted = {
        "policy.precision=fp32": True,
        "cluster.gpus_per_node=0": True,
        "logger.report=false": True,
        f"{name}.max_num_steps={steps}": trains,
        "data.dataset_cfg.max_samples=256": trains and str(data.dataset_name).startswith("generated:"),
        "data.val_max_samples=4": trains and (data.val_dataset_name or data.val_dataset_key),
        "generation.max_new_tokens=8": samples,
        f"{name}.num_prompts_per_step=4": trains and samples and "num_prompts_per_step" not in section.model_fields_set,
        f"{name}.env.num_workers=1": calls_a_reward,
    }
    return [override for override, applies in wanted.items() if applies]


def _type(command):
    """As a shell would, but in this process and this environment."""
    if re.match(r"\(?echo ", command):
        subprocess.run(["bash", "-ec", command], check=True)
        return
    launcher = re.match(r"(pip install uv && )?(uv run (--all-extras |--extra \S+ |--with \S+ )*)?", command)[0]
    assert set(re.findall(r"--extra (\S+)", launcher)) <= set(EXTRAS), command
    program, *arguments = shlex.split(command.removeprefix(launcher), comments=True)
    if program == "nemo-rl" and arguments[-2:-1] == [">"]:
        with Path(arguments[-1]).open("w") as file, redirect_stdout(file):
            assert main(arguments[:-2]) == 0, command
    elif program == "nemo-rl":
        assert main(arguments) == 0, command
    elif program != "pytest":  # which is running
        try:
            with patch.object(sys, "argv", [program, *arguments]):
                runpy.run_path(program, run_name="__main__")
        except SystemExit as end:
            if isinstance(end, nemo_rl.Preempted):
                raise
            assert end.code == 0, command
