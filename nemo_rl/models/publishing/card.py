"""The model card: a model's base, and the data, method and figures of each run that trained it.

It is built only from the options that are listed here, and each is shown by a function that lets no path or secret by.
"""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from safetensors import safe_open

from nemo_rl.config.credentials import HIDDEN, looks_generated
from nemo_rl.config.masking import mask
from nemo_rl.config.objects import is_reference
from nemo_rl.data.files import EXTENSIONS
from nemo_rl.models.loaded import is_temporary
from nemo_rl.models.model_files import EMBEDDING
from nemo_rl.models.names import Part
from nemo_rl.models.publishing.lineage import Lineage, Stage
from nemo_rl.models.publishing.privacy import hub_model_at, public_base
from nemo_rl.models.publishing.repository import Repository
from nemo_rl.remote import is_url

log = logging.getLogger("nemo_rl")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNNAMED = "not shown"
# Options of the algorithm's section. Each is shown if the run has it and it is not off.
_OPTIONS = (
    "learning_rate",
    "lr_schedule",
    "optimizer",
    "num_prompts_per_step",
    "num_generations_per_prompt",
    "advantage.name",
    "loss.name",
    "kl_coeff",
    "entropy_coeff",
    "beta",
    "desirable_weight",
    "undesirable_weight",
)
_TEACHER_OPTIONS = ("teacher.divergence", "teacher.top_k", "teacher.sft_loss_weight")
_HELD_OUT = ("accuracy", "loss", "reward", "margin", "teacher_kl")

Figures = dict[str, dict[int, float]]  # by a metric's key, its first and its last value by their steps


def model_card(repository: Repository, lineage: Lineage, folder: Path, precision: str) -> str:
    """Return the `README.md` for the export in `folder`."""
    last = lineage.stages[-1]
    adapter_config = folder / "adapter_config.json"
    adapter_base = public_base(json.loads(adapter_config.read_bytes())) if adapter_config.exists() else None
    sources = [name for stage in lineage.stages for key in ("", "val_") for name in _sources(stage, key)]
    on_hub = {name for name in set(sources) if _may_be_on_the_hub(name) and repository.has_dataset(name)}
    figures = [_figures(stage) for stage in lineage.stages]

    what = "A LoRA adapter" if adapter_base else "A model"
    base = " on ".join(map(_model_name, lineage.base))
    methods = ", then ".join(stage.method for stage in lineage.stages)
    sections = [
        f"---\n{_metadata(repository.name, lineage, adapter_base, on_hub, figures[-1]).to_yaml()}\n---",
        f"# {repository.name.partition('/')[2]}",
        f"{what} trained from {base} with {methods}, by the `nemo_rl` library. Its weights are in {precision}.",
        "## Use",
        *_usage(repository.name, last, folder, adapter_base),
    ]
    for number, (stage, own_figures) in enumerate(zip(lineage.stages, figures, strict=True), 1):
        sections.append("## Training" if len(lineage.stages) == 1 else f"## Stage {number}: {stage.method}")
        sections.append(_table(["Setting", "Value"], list(_settings(stage, on_hub))))
        if own_figures:
            sections.append(_figure_table(own_figures))
    if not figures[-1]:
        log.warning("The model card has no figures, because the checkpoint's run folder has none or was not found.")
    return "\n\n".join(sections) + "\n"


def _metadata(
    name: str, lineage: Lineage, adapter_base: dict[str, Any] | None, on_hub: set[str], figures: Figures
) -> ModelCardData:
    """Return the card's header. The Hub refuses one whose base or data set is not the id of a repository."""
    last = lineage.stages[-1]
    task = "text-classification" if last.recipe.head == "scalar" else "text-generation"
    base = adapter_base["base_model_name_or_path"] if adapter_base else _hub_id(lineage.base[-1])
    datasets = [source for stage in lineage.stages for source in _sources(stage, "") if source in on_hub]
    split = last.options.get("data.val_dataset_key")
    # Rows that were held out from the training split give no result on that data set, as others would read it.
    held_out = _sources(last, "val_") or (_sources(last, "") if split else [])
    is_one_set = len(held_out) == 1 and not last.options.get("data.val_fraction")
    dataset = held_out[0] if is_one_set and held_out[0] in on_hub else None
    results = []
    for metric in _HELD_OUT:
        value = figures.get(f"val/{metric}", {}).get(last.step)
        if value is not None:
            rounded = float(f"{value:.6g}")
            results.append(EvalResult(task, dataset or "custom", dataset or "Held-out rows", metric, rounded))
    return ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if adapter_base else "finetune"),
        datasets=list(dict.fromkeys(datasets)) or None,
        library_name="peft" if adapter_base else "transformers",
        pipeline_tag=task,
        tags=["nemo_rl", *(stage.algorithm for stage in lineage.stages), *(["lora"] if adapter_base else [])],
        model_name=name.partition("/")[2] if results else None,
        eval_results=results or None,
    )


def _usage(name: str, stage: Stage, folder: Path, adapter_base: dict[str, Any] | None) -> Iterator[str]:
    """Yield the code that loads the model, after any remark on it."""
    configs = [folder, folder / "base_model", stage.checkpoint / "policy" / "huggingface"]
    config = json.loads(next(path for each in configs for path in each.glob("config.json")).read_bytes())
    model_class = "AutoModelForImageTextToText" if "vision_config" in config else "AutoModelForCausalLM"
    if stage.recipe.head == "scalar":
        model_class = "AutoModelForSequenceClassification"
    trust = ", trust_remote_code=True" if any(folder.glob("*.py")) else ""
    imports = [f"from transformers import {model_class}, AutoTokenizer"]
    lines = [f'tokenizer = AutoTokenizer.from_pretrained("{name}"{trust})']
    if adapter_base is None:
        lines.append(f'model = {model_class}.from_pretrained("{name}"{trust})')
        yield _python(imports, lines)
        return

    imports.insert(0, "from peft import PeftModel")
    if (folder / "base_model").is_dir():
        yield "The adapter's base is in the folder `base_model`."
        imports.insert(0, "from huggingface_hub import snapshot_download")
        base = f'snapshot_download("{name}") + "/base_model"'  # with `subfolder`, transformers finds the adapter
    elif adapter_base["base_model_name_or_path"]:
        base = '"{base_model_name_or_path}", revision="{revision}"'.format(**adapter_base)
    else:
        log.warning("The adapter's base is a local folder, which is not pushed. Whoever loads the adapter needs it.")
        yield "The adapter's base is not on the Hub. `BASE` stands for your copy of it."
        base = "BASE"
    for quantization in folder.glob("quantization_config.json"):
        imports[-1] += ", BitsAndBytesConfig"
        arguments = ", ".join(f"{key}={value!r}" for key, value in json.loads(quantization.read_bytes()).items())
        lines.append(f"four_bits = BitsAndBytesConfig({arguments})")
        base += ", quantization_config=four_bits"
    if stage.recipe.head == "scalar":
        base += ", num_labels=1"
    lines.append(f"base = {model_class}.from_pretrained({base}{trust})")
    if stage.recipe.head == "scalar":  # the pad token decides which token is scored
        lines.append("base.config.get_text_config().pad_token_id = tokenizer.pad_token_id")
    if size := _grown_vocabulary(folder, config):
        lines.append(f"base.resize_token_embeddings({size})")
    yield _python(imports, [*lines, f'model = PeftModel.from_pretrained(base, "{name}")'])


def _python(imports: list[str], lines: list[str]) -> str:
    return "\n".join(["```python", *imports, "", *lines, "```"])


def _grown_vocabulary(folder: Path, config: dict[str, Any]) -> int | None:
    """Return the number of tokens, if an adapter brings embeddings of its own, which may be more than its base's."""
    with safe_open(folder / "adapter_model.safetensors", "pt") as tensors:
        names = tensors.keys()
    has_embeddings = any(re.search(rf"\.{EMBEDDING}(\.base_layer)?\.weight$", name) for name in names)
    return config.get("text_config", config).get("vocab_size") if has_embeddings else None


def _settings(stage: Stage, on_hub: set[str]) -> Iterator[list[str]]:
    """Yield the rows of a stage's table."""
    options = stage.options
    section = stage.algorithm

    def data(key: str) -> str:
        return ", ".join(_data_name(source, on_hub, options.get("data.subset")) for source in _sources(stage, key))

    loop = stage.state["description"].get("the loop", "the algorithm's own")
    yield ["Method", stage.method if loop == "the algorithm's own" else f"the loop {_code(loop)}, as {stage.method}"]
    yield ["Steps", f"{stage.step:,}"]
    if size := stage.state.get("update_size"):
        yield ["Samples in an update", f"{size:,}"]
    yield ["Data", data("")]
    if held_out := data("val_"):
        yield ["Held-out data", held_out]
    elif split := options.get("data.val_dataset_key"):
        yield ["Held-out data", f"its split {_value(split)}"]
    if share := options.get("data.val_fraction"):
        is_a_count = isinstance(share, int | float) and share > 1
        yield ["Held-out data", f"{share:,.0f} of its rows" if is_a_count else f"a share of {_value(share)} of it"]
    if rewards := list(_rewards(stage)):
        yield ["Reward", " + ".join(rewards)]
    if options.get(f"{section}.env.name", "single_turn") != "single_turn":
        yield ["Environment", _value(options[f"{section}.env.name"])]
    if stage.has_a_teacher:
        teacher = options.get(f"{section}.teacher.model_name")
        name = _given_model_name(teacher) if teacher else "the model that the run began with"
        yield ["Teacher", f"{name}, with a hint" if options.get(f"{section}.teacher.hint") else name]
    if lora := stage.recipe.lora.rank:
        in_four_bits = ", on a base in 4 bits" if stage.recipe.holds_4bit else ""
        yield ["LoRA", f"rank {lora}, alpha {_value(stage.recipe.lora.alpha)}{in_four_bits}"]
    sampling = ["generation.temperature", "generation.max_new_tokens"] if f"{section}.env.name" in options else []
    names = _OPTIONS + _TEACHER_OPTIONS if stage.has_a_teacher else _OPTIONS
    for key in [*(f"{section}.{name}" for name in names), *sampling, "policy.precision", "seed"]:
        if options.get(key) or (key == "seed" and key in options):
            yield [f"`{key}`", _value(options[key])]


def _rewards(stage: Stage) -> Iterator[str]:
    env = f"{stage.algorithm}.env"
    if reward := stage.options.get(f"{env}.reward"):
        is_a_model = reward.startswith("model:")
        yield f"the model {_given_model_name(reward.removeprefix('model:'))}" if is_a_model else _value(reward)
    for key, weight in stage.options.items():
        if named := re.fullmatch(rf"{env}\.rewards\.([\w-]+)\.weight", key):
            yield _code(named[1]) if weight == 1 else f"{_value(weight)} * {_code(named[1])}"


def _sources(stage: Stage, prefix: str) -> list[str]:
    """Return the names of the training data, or with the prefix "val_" those of the held-out data."""
    names = stage.options.get(f"data.{prefix}dataset_name") or []
    return names if isinstance(names, list) else [names]


def _figures(stage: Stage) -> Figures:
    """Return the first and the last value of the held-out metrics, and of the training's reward or else its loss."""
    history = stage.history()
    keys = [f"val/{name}" for name in _HELD_OUT]
    keys += [f"val/reward/{key.split('.')[3]}" for key in stage.options if ".env.rewards." in key]
    has_a_reward = any("train/reward" in row for row in history)
    figures = {}
    for key in dict.fromkeys([*keys, "val/count", "train/reward" if has_a_reward else "train/loss"]):
        rows = [row for row in history if row.get(key) is not None]
        if rows:
            figures[key] = {row["step"]: row[key] for row in (rows[0], rows[-1])}
    if "val/reward" in figures and figures["val/reward"] == figures.get("val/accuracy"):  # a reward of 0 or 1
        del figures["val/reward"]
    return figures


def _figure_table(figures: Figures) -> str:
    rows = []
    for key, values in figures.items():
        if key == "val/count":
            continue
        cells = [f"{value:.4g} at step {step}" for step, value in values.items()]
        name = key.replace("val/", "Held-out ").replace("train/", "Training ").replace("/", ": ")
        rows.append([name, cells[0] if len(cells) > 1 else "", cells[-1]])
    table = _table(["Figure", "First", "Last"], rows)
    if counts := figures.get("val/count"):
        table += f"\n\nHeld-out rows: {counts[max(counts)]:,.0f}."
        if 0 in counts:
            table += " Step 0 is before this training."
    return table


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _hub_id(part: Part) -> str | None:
    if part.is_on_hub:
        return part.name.partition("@")[0]
    cached = hub_model_at(part.name)
    return cached[0] if cached else None


def _model_name(part: Part) -> str:
    """Name a model by its id and commit on the Hub, or else by its folder's own name."""
    if repository := _hub_id(part):
        commit = re.search(r"[@/]([0-9a-f]{40})/?$", part.name)
        return f"[{repository}](https://huggingface.co/{repository})" + (f" at `{commit[1][:12]}`" if commit else "")
    name = None if is_temporary(part.name) else _given_model_name(part.name)
    return "a model that is not on the Hub" + (f" ({name})" if name else "")


def _given_model_name(name: str) -> str:
    """Name a model as the config gave it, where `ORG/MODEL` may as well be a folder, by its last part alone."""
    run = re.sub(r"/(model|(checkpoints|exports)(/\w+)?)/*$", "", name)  # which says more than "model" or "step_20"
    return _last_name(run) or _UNNAMED


def _may_be_on_the_hub(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(EXTENSIONS) and not Path(name).exists()


def _data_name(name: str, on_hub: set[str], subset: str | None) -> str:
    if name in on_hub:
        return f"[{name}](https://huggingface.co/datasets/{name})" + (f" ({_value(subset)})" if subset else "")
    if is_reference(name):
        return "rows given in Python"
    if generated := re.match(r"generated:[\w/-]+", name):
        return f"`{generated[0]}`"
    own_name = _last_name(name)
    if is_url(name):  # anything but a file's name may be a key
        is_a_file = own_name and own_name.strip("`").lower().endswith(EXTENSIONS)
        return f"{own_name} (remote)" if is_a_file else "remote files"
    return f"{own_name} (local)" if own_name else _UNNAMED


def _last_name(path: str) -> str | None:
    """Return a file's or a folder's own name, unless it is hidden or may be a key."""
    path = re.sub(r"\$\{[^}]*\}+", HIDDEN, mask(path))
    if is_url(path):  # of which the server's name is private
        path = re.sub(r"^.*://[^/]*|[?#].*", "", path)
    name = PurePosixPath(path).name
    if not name or HIDDEN in name or looks_generated(name) or name in ("~", "..", Path.home().name):
        return None
    return _code(name)


def _value(value: Any) -> str:
    """Show a number, one of an option's choices, or the name of a function of the user's without its file."""
    if isinstance(value, int | float):
        return f"{value:g}" if isinstance(value, float) else str(value)
    if isinstance(value, list):
        return ", ".join(map(_value, value))
    text = mask(str(value))
    if own := re.fullmatch(r".*\.py:(\w+)|<python (?:function|class) (\w+)>", text):
        return f"{_code(own[1] or own[2])} (custom)"
    return _code(text) if re.fullmatch(r"[\w.+-]+", text) and not looks_generated(text) else _UNNAMED


def _code(text: str) -> str:
    """Return a name as Markdown code, without the characters that could end that or its table's cell."""
    return "`" + re.sub(r"[^\w .,+*=@()-]", "_", text)[:100] + "`"
