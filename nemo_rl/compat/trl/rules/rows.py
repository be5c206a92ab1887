"""Where the rows come from, and their order."""

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, listed
from nemo_rl.compat.trl.rules.programs import samples

_FILE_FORMATS = ("json", "parquet", "csv", "arrow")
_READ_BESIDE_THE_CHAT = ("chat_template_kwargs", "tools")  # unless a mixture's `columns` leave them out


def mixture(entries: list[Values], view: View) -> Values:
    """Translate a list of data sets, of TRL's or of the alignment handbook's."""
    if not entries:
        raise NoEffect("it is empty")
    sources = [(source, entry) for entry in entries for source in _sources(entry, view)]
    values: Values = {
        "data.dataset_name": [source for source, _ in sources],
        "data.dataset_key": [entry.get("split") or "train" for _, entry in sources],
    }
    if any("%" in split or "+" in split for split in values["data.dataset_key"]):
        raise Unsupported("a split is taken whole, or by the numbers of its rows")
    subsets = {entry.get("name") or entry.get("config") or "default" for entry in entries}
    columns = {frozenset(entry.get("columns") or ()) for entry in entries}
    if len(subsets) > 1 or len(columns) > 1:
        raise Unsupported("all sources have one subset and the same columns", instead=values)
    if subsets != {"default"}:
        values["data.subset"] = subsets.pop()
    if columns == {frozenset(["messages"])}:
        values["data.prompt_key"] = "messages"
    if columns == {frozenset(["text"])}:
        values["data.text_key"] = "text"
    weights = [entry.get("weight", 1) for _, entry in sources]
    if any(weight not in (1, None) for weight in weights):
        values["data.dataset_weights"] = [1 if weight is None else weight for weight in weights]
    if kept := columns.pop():
        values["data.ignore_columns"] = [name for name in _READ_BESIDE_THE_CHAT if name not in kept]
    if any(entry.get("fraction") is not None for entry in entries):
        raise Unsupported("set data.dataset_weights, which counts passes over each source", instead=values)
    return values


def _sources(entry: Values, view: View) -> list[str]:
    """Return the Hub id or the files of one data set in a list."""
    name = entry.get("path") or entry["id"]
    files = entry.get("data_files")
    if name in _FILE_FORMATS and isinstance(files, str | list) and not entry.get("data_dir"):
        return listed(files, view)
    if files or entry.get("data_dir"):
        raise Unsupported("a source is a whole data set, or files under the `path` json, parquet, csv or arrow")
    return [name]


def held_out(size: float, view: View) -> float:
    if size == 1:
        raise Unsupported("at least two rows are held out")
    return size


def prompt_column(column: str | None, view: View) -> Values:
    """TRL gives a prompt that is text no chat template. Only the rows show their form, so the run checks it."""
    if column:
        return {"data.prompt_key": column}
    if view["trainer"] == "gkd":
        return {"data.prompt_key": "messages"}
    return {"data.require_messages": view["chat_template"] != "plain"}


def completion_only(is_on: bool, view: View) -> Values:
    if not is_on:
        raise Unsupported("a row's prompt column is never trained; if the rows have none, nothing is lost")
    return {}


def order(strategy: str, view: View) -> bool:
    if samples(view) and view["trainer"] != "gkd":
        return view["shuffle_dataset"] is not False
    if view["trainer"] == "kto" and not view.recipe.release:  # it shuffles the rows, and then takes them in sequence
        return True
    if strategy not in ("random", "sequential"):
        raise Unsupported(f"{strategy!r} is neither random nor sequential")
    return strategy == "random" or bool(view["shuffle_dataset"])
