"""Translating the `data` section of NVIDIA's NeMo RL, which is either flat or has `train` and `validation`."""

import re
from typing import Any, NamedTuple

from nemo_rl.compat.nemo.placeholders import require_path
from nemo_rl.compat.recipe import Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.config.files import read_text
from nemo_rl.data.prompt_template import escaped

_ROWS = "pkg://nemo_rl/compat/nemo/rows.py"


class KnownDataset(NamedTuple):
    """A data set that NeMo RL knows by name.

    Attributes:
        name: Its Hub id, or None for a local file.
        split: Its default split.
        subset: Its subset on the Hub.
        held_out: The share that is held out for validation unless the recipe says otherwise. With None, none ever is.
        validation: The validation set that comes with it in the flat layout.
        reader: The function in `rows.py` that reads it.
    """

    name: str | None
    split: str = "train"
    subset: str | None = None
    held_out: float | None = None
    validation: str | None = None
    reader: str | None = None


_SIMPLE_EVALS = "https://openaipublic.blob.core.windows.net/simple-evals"
_MMLU_LANGUAGES = (
    *("AR-XY", "BN-BD", "DE-DE", "ES-LA", "FR-FR", "HI-IN", "ID-ID"),
    *("IT-IT", "JA-JP", "KO-KR", "PT-BR", "SW-KE", "YO-NG", "ZH-CN"),
)
_MULTIPLE_CHOICE = ("gpqa_main", "gpqa_diamond", "mmlu", "mmlu_pro")  # these readers
_LOCAL = KnownDataset(None, held_out=0)
KNOWN = {
    "openmathinstruct-2": KnownDataset("nvidia/OpenMathInstruct-2", "train_1M", held_out=0.05),
    "openmathinstruct2": KnownDataset("nvidia/OpenMathInstruct-2", "train_1M", held_out=0.05),
    "deepscaler": KnownDataset("agentica-org/DeepScaleR-Preview-Dataset", validation="aime2024"),
    "dapomath17k": KnownDataset("BytedTsinghua-SIA/DAPO-Math-17k", validation="dapomathaime2024"),
    "dapomathaime2024": KnownDataset("BytedTsinghua-SIA/AIME-2024"),
    "aime2024": KnownDataset("HuggingFaceH4/aime_2024"),
    "aime2026": KnownDataset("MathArena/aime_2026"),
    "gsm8k": KnownDataset("openai/gsm8k", subset="main"),
    "math": KnownDataset(f"{_SIMPLE_EVALS}/math_test.csv"),
    "math500": KnownDataset("HuggingFaceH4/MATH-500", "test"),
    "gpqa": KnownDataset("Idavidrein/gpqa", reader="gpqa_main"),
    "gpqa_diamond": KnownDataset("Idavidrein/gpqa", reader="gpqa_diamond"),
    "mmlu_pro": KnownDataset("TIGER-Lab/MMLU-Pro", "test", reader="mmlu_pro"),
    **dict.fromkeys(("mmlu", "mmlu_en-us"), KnownDataset(f"{_SIMPLE_EVALS}/mmlu.csv", reader="mmlu")),
    **{
        f"mmlu_{language.lower()}": KnownDataset(f"{_SIMPLE_EVALS}/mmlu_{language}.csv", reader="mmlu")
        for language in _MMLU_LANGUAGES
    },
    "tulu3_sft_mixture": KnownDataset("allenai/tulu-3-sft-mixture", held_out=0.05),
    "nemotron-cascade-2-sft-math": KnownDataset("nvidia/Nemotron-Cascade-2-SFT-Data", subset="math", held_out=0.05),
    "tulu3preference": KnownDataset("allenai/llama-3.1-tulu-3-8b-preference-mixture"),
    "squad": KnownDataset("rajpurkar/squad", validation="squad", reader="squad"),
    "helpsteer3": KnownDataset("nvidia/HelpSteer3", validation="helpsteer3", reader="helpsteer3"),
    "responsedataset": _LOCAL,
    "binarypreferencedataset": _LOCAL,
    "openai_format": _LOCAL,
    "nemogymdataset": KnownDataset(None),
    "preferencedataset": _LOCAL._replace(reader="ranked"),
}
_COLUMNS = {
    "input_key": "prompt_key",
    "chat_key": "prompt_key",
    "problem_key": "prompt_key",
    "solution_key": "answer_key",
    "prompt_key": "prompt_key",
    "chosen_key": "chosen_key",
    "rejected_key": "rejected_key",
    "system_prompt": "system_prompt",
}


class _Source:
    """One data set of the recipe. An option that it does not set comes from `data.default`, and then from `data`."""

    def __init__(self, view: View, side: str, values: Values | None = None) -> None:
        self._view = view
        self._side = side  # "train" or "validation"
        self._values = values or {}
        name = str(self["dataset_name"])
        if view.algorithm == "eval" and name.lower() not in KNOWN and self["problem_key"]:  # a file of problems
            self._values = self._values | {"data_path": name, "split": None}
            name = "responsedataset"
        if name.lower() not in KNOWN:
            raise Unsupported(f"the data set {name!r} is unknown here. Accept this key, and set data.dataset_name.")
        self.known = KNOWN[name.lower()]
        self.split = self["split"] or self.known.split
        self.name = self.known.name or self["data_path"]
        if self.known.name and self.known.reader and "://" not in self.name:
            self.name = f"{self.name}:{self.split}"

    @property
    def names_a_split(self) -> bool:
        """Whether its split goes into a native key. A reader gets it with the name, and a file at a URL has none."""
        if self.known.reader or "://" in str(self.name):
            return False
        return bool(self.known.name or self["split"])

    def require_a_file(self) -> None:
        """Ask for the path of a local data set, if its section leaves that to whoever launches it."""
        key = f"data.{self._side}.data_path"
        if not self.known.name and key in self._view.recipe.given:
            require_path(self.name, key, f"the {self._side} file")

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        keys = [f"data.{self._side}.{name}", f"data.default.{name}", f"data.{name}"]
        return next((self._view[key] for key in keys if key in self._view.recipe.given), None)


def _sources(view: View) -> tuple[list[_Source], list[_Source]]:
    """Return the recipe's training and validation data sets."""
    if not any(key.startswith("data.train.") or key == "data.train" for key in view.recipe.given):
        return _flat_sources(view)
    train_entries = _entries(view, "train")
    validation_entries = _entries(view, "validation")
    train = [_Source(view, "train", entry) for entry in train_entries]
    validation = [_Source(view, "validation", entry) for entry in validation_entries]
    return train, validation


def _entries(view: View, side: str) -> list[Values]:
    """Return the entries of `data.train` or `data.validation`, which is a list or a single section."""
    if view[f"data.{side}"]:
        return view[f"data.{side}"]
    is_a_section = any(key.startswith(f"data.{side}.") for key in view.recipe.given)
    return [{}] if is_a_section else []  # `_Source` reads a section's keys itself


def _flat_sources(view: View) -> tuple[list[_Source], list[_Source]]:
    train_path = view["data.train_data_path"] or view["data.data_path"]
    train = _Source(view, "train", {"data_path": train_path} | _split(view, "train"))
    if val_path := view["data.val_data_path"]:
        return [train], [_Source(view, "validation", {"data_path": val_path} | _split(view, "val"))]
    if not train.known.validation:
        return [train], []
    values: Values = {"dataset_name": train.known.validation}
    if train.known.validation == "aime2024":
        values["repeat"] = 16
    if train.known.reader:
        values["split"] = "validation"
    return [train], [_Source(view, "validation", values)]


def _split(view: View, side: str) -> Values:
    split = view[f"data.{side}_split"]
    return {"split": split} if split else {}


def _held_out(source: _Source) -> float | None:
    """Return the share of a data set that is held out for validation."""
    given = source["split_validation_size"] if source["test_size"] is None else source["test_size"]
    return source.known.held_out if given is None or source.known.held_out is None else given


def has_validation(view: View) -> bool:
    try:
        train, validation = _sources(view)
    except Unsupported:  # the data set's own key gets that verdict
        return False
    return bool(validation or any(map(_held_out, train)))


def repeats(view: View) -> int:
    """Return how often each validation row is listed. Rows that are held out are listed once."""
    if not has_validation(view):
        return 1
    train, validation = _sources(view)
    return 1 if any(map(_held_out, train)) else max(source["repeat"] or 1 for source in validation)


def environments(view: View) -> set[str]:
    """Return the names of the environments that score the recipe's data sets."""
    try:
        train, validation = _sources(view)
    except Unsupported:  # the data set's own key gets that verdict
        return set()
    return {source["env_name"] or "math" for source in train + validation}


def data(name: Any, view: View) -> Values:
    """Translate the whole `data` section."""
    train, validation = _sources(view)
    for source in train + validation:
        source.require_a_file()
    first = train[0]
    section = "eval" if view.algorithm == "eval" else "data"
    if len({source.known.reader for source in train + validation}) > 1:
        raise Unsupported("these data sets need different readers")
    values = _names(train, f"{section}.dataset_") | _names(validation, "data.val_dataset_")
    values |= _columns(train + validation, view)
    subsets = (source["subset"] or source.known.subset for source in train + validation)
    values["data.subset"] = next(filter(None, subsets), None)
    values["data.dataset_class"] = first.known.reader and f"{_ROWS}:{first.known.reader}"
    values["data.dataset_cfg.max_samples"] = first["max_samples"]
    if section == "data":
        values |= _fractions(train)
    prompts = {(source["prompt_file"], source["system_prompt_file"]) for source in train + validation}
    if len(prompts) > 1:
        raise Unsupported("all rows have the same prompt_file and system_prompt_file here")
    template, system = (_read_prompt_file(file, view) for file in prompts.pop())
    if template:
        has_choices = first.known.reader in _MULTIPLE_CHOICE  # whose prompt file is no format string
        values["data.prompt_template"] = (
            escaped(template) + "\n\n{prompt}" if has_choices else _prompt_template(template)
        )
    elif first.known.reader in _MULTIPLE_CHOICE:
        raise Unsupported("without a prompt_file, NeMo RL shows the model no choices. Set data.prompt_file.")
    if system and view.algorithm not in ("sft", "dpo", "rm"):  # whose processors do not read it
        values["data.system_prompt"] = system
    return values


def _fractions(train: list[_Source]) -> Values:
    """Return the native keys that hold rows out of the training data sets."""
    shares = [_held_out(source) or 0 for source in train]
    if not any(shares):
        return {}
    if max(shares) >= 1:
        raise Unsupported("give split_validation_size as a share of the rows, and not as their number")
    seed = next(source["seed"] for source in train if _held_out(source))
    return {
        "data.val_fraction": shares[0] if len(set(shares)) == 1 else shares,
        "data.dataset_cfg.seed": None if seed == 42 else seed,
    }


def _prompt_template(format_string: str) -> str:
    """Turn a Python format string, with `{}` for the prompt, into a `data.prompt_template`."""
    pieces = re.split(r"(?<!\{)\{\}(?!\})", format_string)
    return "{prompt}".join(escaped(piece.replace("{{", "{").replace("}}", "}")) for piece in pieces)


def _names(sources: list[_Source], start: str) -> Values:
    """Return the native keys that name these data sets and their splits. `start` is how those keys begin."""
    names = [source.name for source in sources]
    splits = [source.split for source in sources]
    values: Values = {f"{start}name": names[0] if len(names) == 1 else names or None}
    if any(source.names_a_split for source in sources):
        values[f"{start}key"] = splits[0] if len(set(splits)) == 1 else splits
    return values


def _columns(sources: list[_Source], view: View) -> Values:
    """Return the native keys that name the first data set's columns, which all the others must then have."""
    source = sources[0]
    values = {f"data.{ours}": source[name] for name, ours in _COLUMNS.items() if source[name]}
    is_plain = str(source["dataset_name"]).lower() == "responsedataset"
    is_open_math = all("OpenMath" in str(other.name) for other in sources)
    output = source["output_key"] or ("expected_answer" if is_open_math else None)
    if is_plain and source["input_key"]:
        output = output or "output"
    if output:
        values["data.response_key" if view.algorithm == "sft" else "data.answer_key"] = output
    return values


def _read_prompt_file(file: str | None, view: View) -> str | None:
    if not file:
        return None
    path = view.find(file)
    if not path:
        raise Unsupported(f"{file} is not here. Import in the recipe's repository, or set that key to null.")
    return read_text(path)
