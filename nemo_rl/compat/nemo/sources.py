"""The `data` section of NVIDIA's NeMo RL, in its flat layout and in that with `train` and `validation`."""

import re
from typing import Any, NamedTuple

from nemo_rl.compat.recipe import Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.config.files import read_text
from nemo_rl.data.prompt_template import escaped

_ROWS = "pkg://nemo_rl/compat/nemo/rows.py"


class Known(NamedTuple):
    name: str | None  # null for a local file
    split: str = "train"
    subset: str | None = None
    held_out: float | None = None  # unless the recipe says otherwise. Null never holds out
    validation: str | None = None  # the set that it brings in the flat layout
    repeat: int = 1
    reader: str | None = None  # in rows.py


_AIME = Known("HuggingFaceH4/aime_2024", repeat=16)
_LOCAL = Known(None, held_out=0)
KNOWN = {
    "openmathinstruct-2": Known("nvidia/OpenMathInstruct-2", "train_1M", held_out=0.05),
    "openmathinstruct2": Known("nvidia/OpenMathInstruct-2", "train_1M", held_out=0.05),
    "deepscaler": Known("agentica-org/DeepScaleR-Preview-Dataset", validation="aime2024"),
    "dapomath17k": Known("BytedTsinghua-SIA/DAPO-Math-17k", validation="dapomathaime2024"),
    "dapomathaime2024": Known("BytedTsinghua-SIA/AIME-2024"),
    "aime2024": _AIME,
    "aime2026": Known("MathArena/aime_2026"),
    "gsm8k": Known("openai/gsm8k", subset="main"),
    "math500": Known("HuggingFaceH4/MATH-500", "test"),
    "tulu3_sft_mixture": Known("allenai/tulu-3-sft-mixture", held_out=0.05),
    "tulu3preference": Known("allenai/llama-3.1-tulu-3-8b-preference-mixture"),
    "squad": Known("rajpurkar/squad", validation="squad", reader="squad"),
    "helpsteer3": Known("nvidia/HelpSteer3", validation="helpsteer3", reader="helpsteer3"),
    "responsedataset": _LOCAL,
    "binarypreferencedataset": _LOCAL,
    "openai_format": _LOCAL,
    "preferencedataset": _LOCAL._replace(reader="ranked"),
}
_COLUMNS = {
    "input_key": "prompt_key",
    "chat_key": "prompt_key",
    "problem_key": "prompt_key",
    "solution_key": "answer_key",
}
_COLUMNS |= {name: name for name in ("prompt_key", "chosen_key", "rejected_key", "system_prompt")}


class _Source:
    """One entry, over `data.default`."""

    def __init__(self, view: View, side: str, own: Values | None = None) -> None:
        self._view, self._side, self._own = view, side, own or {}
        name = str(self["dataset_name"])
        if name.lower() not in KNOWN:
            raise Unsupported(f"the data set {name!r} is unknown here. Accept this key, and set data.dataset_name.")
        self.known = KNOWN[name.lower()]
        self.split = self["split"] or self.known.split
        self.name = self.known.name or self["data_path"]
        if self.known.name and self.known.reader:
            self.name = f"{self.name}:{self.split}"

    def __getitem__(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        keys = [f"data.{self._side}.{name}", f"data.default.{name}", f"data.{name}"]
        return next((self._view[key] for key in keys if key in self._view.recipe.given), None)


def _sources(view: View) -> tuple[list[_Source], list[_Source]]:
    if not any(key.startswith("data.train.") or key == "data.train" for key in view.recipe.given):
        train = _Source(
            view, "train", {"data_path": view["data.train_data_path"] or view["data.data_path"]} | _split(view, "train")
        )
        own: Values = {"dataset_name": train.known.validation} | ({"split": "validation"} if train.known.reader else {})
        if path := view["data.val_data_path"]:
            own = {"data_path": path} | _split(view, "val")
        return [train], [_Source(view, "validation", own)] if path or train.known.validation else []
    sides = {
        side: view[f"data.{side}"] or [{}] * any(key.startswith(f"data.{side}.") for key in view.recipe.given)
        for side in ("train", "validation")
    }
    train_sources, val_sources = ([_Source(view, side, own) for own in entries] for side, entries in sides.items())
    return train_sources, val_sources


def _split(view: View, side: str) -> Values:
    return {"split": split} if (split := view[f"data.{side}_split"]) else {}


def _held_out(source: _Source) -> float | None:
    given = source["split_validation_size"] if source["test_size"] is None else source["test_size"]
    return source.known.held_out if given is None or source.known.held_out is None else given


def has_validation(view: View) -> bool:
    try:
        train, validation = _sources(view)
    except Unsupported:  # which is said of the data set's own key
        return False
    return bool(validation or _held_out(train[0]))


def repeats(view: View) -> int:
    """How often each validation row is listed."""
    validation = _sources(view)[1] if has_validation(view) else []
    return max([1, *(source["repeat"] or source.known.repeat for source in validation)])


def data(name: Any, view: View) -> Values:
    train, validation = _sources(view)
    first, section = train[0], "eval" if view.algorithm == "eval" else "data"
    if len({source.known.reader for source in train + validation}) > 1:
        raise Unsupported("these data sets need different readers")
    values = _names(train, f"{section}.dataset_") | _names(validation, "data.val_dataset_") | _columns(first, view)
    values["data.subset"] = next(filter(None, (s["subset"] or s.known.subset for s in train + validation)), None)
    values["data.dataset_class"] = first.known.reader and f"{_ROWS}:{first.known.reader}"
    values["data.dataset_cfg.max_samples"] = first["max_samples"]
    if (share := _held_out(first)) and section == "data":
        if validation:
            raise Unsupported("rows are held out or come from data.validation, not both. Set split_validation_size=0.")
        values |= {"data.val_fraction": share, "data.dataset_cfg.seed": None if first["seed"] == 42 else first["seed"]}
    prompts = {(source["prompt_file"], source["system_prompt_file"]) for source in train + validation}
    if len(prompts) > 1:
        raise Unsupported("all rows have the same prompt_file and system_prompt_file here")
    template, system = (_text(file, view) for file in prompts.pop())
    if template:
        values["data.prompt_template"] = _prompt_template(template)
    return values | ({"data.system_prompt": system} if system else {})


def _prompt_template(format_string: str) -> str:
    """Turn a Python format string, with `{}` for the prompt, into a `data.prompt_template`."""
    pieces = re.split(r"(?<!\{)\{\}(?!\})", format_string)
    return "{prompt}".join(escaped(piece.replace("{{", "{").replace("}}", "}")) for piece in pieces)


def _names(sources: list[_Source], start: str) -> Values:
    names, splits = [source.name for source in sources], [source.split for source in sources]
    values: Values = {f"{start}name": names[0] if len(names) == 1 else names or None}
    if any(not source.known.reader and (source.known.name or source["split"]) for source in sources):
        values[f"{start}key"] = splits[0] if len(set(splits)) == 1 else splits
    return values


def _columns(source: _Source, view: View) -> Values:
    values = {f"data.{ours}": source[name] for name, ours in _COLUMNS.items() if source[name]}
    is_plain = str(source["dataset_name"]).lower() == "responsedataset"
    output = source["output_key"] or ("expected_answer" if "OpenMath" in str(source.name) else None)
    if is_plain and source["input_key"]:
        output = output or "output"
    return values | ({"data.response_key" if view.algorithm == "sft" else "data.answer_key": output} if output else {})


def _text(file: str | None, view: View) -> str | None:
    if file and not view.find(file):
        raise Unsupported(f"{file} is not here. Import in the recipe's repository, or set that key to null.")
    return read_text(path) if file and (path := view.find(file)) else None
