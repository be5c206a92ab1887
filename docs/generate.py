"""Write the references, the JSON Schema and the migration pages' tables: python docs/generate.py"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from api_reference import api_page
from pydantic.fields import FieldInfo

from nemo_rl.compat.table import ABSENT, KeyRule, load_table
from nemo_rl.config.compose import SPELLINGS
from nemo_rl.config.ignored import IGNORED_KEYS
from nemo_rl.config.marks import ByContent, OnlyIn, conditions_of, reason_at
from nemo_rl.config.meaning import fields_along, same_result_mark
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import SCHEMA_FILE, options

DOCS = Path(__file__).parent
PAGES = {
    "from_verl.md": ["verl", "verl-sft"],
    "from_skyrl.md": ["skyrl", "skyrl-sft"],
    "from_nemo_rl.md": ["nemo-rl"],
    "from_trl.md": ["trl"],
}
MARK = "<!-- docs/generate.py writes the rest of this page. -->\n"
_OPTIONS_INTRODUCTION = """# Options

Generated from the options' definitions. [Configuration](configuration.md) says how to set them.

- **No effect if** lists when a run warns that an option has no effect. A condition on a whole section is in the row
  `SECTION.*`. The section of an algorithm has no effect in a run of another.
- **Changes the result** says whether a [resumed run](checkpoints.md#resuming) must keep the value. `no` is for options
  that set a run's length, layout, speed or records. With `by content` the value may change, as long as the rows, the
  code or the size of an update stay the same.
"""


def _meaning(field: FieldInfo) -> str:
    meaning = " ".join(str(field.description).split())
    choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
    if len(choices) > 1:
        meaning += f" One of {', '.join(choices)}."
    return meaning.replace("|", "\\|")  # or it would end the table's cell


def _conditions(key: str, field: FieldInfo) -> str:
    """Return when a field has no effect. An algorithm's name becomes ALGO, so that its rows equal the others'."""
    section, dot, rest = key.partition(".")
    conditions = conditions_of(field)
    if dot and section in ALGORITHMS:
        key = f"ALGO.{rest}"
        # Inside an algorithm's own section, a mark that allows that algorithm says nothing.
        conditions = [mark for mark in conditions if not (isinstance(mark, OnlyIn) and section in mark.algorithms)]
    return "; or ".join(reason_at(key, condition) for condition in conditions)


def _effect_on_result(key: str) -> str:
    mark = same_result_mark(key)
    if mark is None:
        return "yes"
    if isinstance(mark, ByContent):
        return "by content"
    if mark.only:
        return "yes, except " + ", ".join(f"`{name}`" for name in mark.only)
    if mark.except_for:
        return "only " + ", ".join(f"`{name}`" for name in mark.except_for)
    return "no"


def _rows() -> dict[str, str]:
    """Return the cells after the key, for each option and for each section that has conditions of its own."""
    rows = {}
    for key, field in options():
        if key in IGNORED_KEYS:
            continue
        *sections, _ = fields_along(key)
        for section_key, section in sections:
            if section_key not in ALGORITHMS and conditions_of(section):
                rows[f"{section_key}.*"] = f" | | {_conditions(section_key, section)} |"
        default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
        rows[key] = f"{default} | {_meaning(field)} | {_conditions(key, field)} | {_effect_on_result(key)}"
    return rows


def _sections() -> dict[str, list[str]]:
    """Group the rows under headings. A row that several algorithms have alike is listed once."""
    rows, sections = _rows(), defaultdict(list)
    for key, text in rows.items():
        section, _, name = key.partition(".")
        owners = [other for other in ALGORITHMS if section in ALGORITHMS and rows.get(f"{other}.{name}") == text]
        if len(owners) < 2 or name == "learning_rate":
            sections[section if name else "run"].append(f"| `{key}` | {text.replace('ALGO.', f'{section}.')} |")
        elif section == owners[0]:
            sections[f"ALGO: any of {', '.join(owners)}"].append(f"| `ALGO.{name}` | {text} |")
    return sections


def _options_page() -> str:
    lines = [_OPTIONS_INTRODUCTION]
    for section, entries in _sections().items():
        lines += [f"## {section}", "", "| Key | Default | Meaning | No effect if | Changes the result |"]
        lines += ["|---|---|---|---|---|", *entries, ""]
    lines += ["## Ignored keys", "", "These are accepted so that configs for NVIDIA's NeMo RL load.", ""]
    lines += ["| Key | Why it has no effect |", "|---|---|"]
    lines += [f"| `{key}` | {reason} |" for key, reason in IGNORED_KEYS.items()]
    return "\n".join(lines) + "\n"


def _schema() -> str:
    """For one file, which may inherit any key, leave a heading empty, or give a value as text or as `${...}`."""
    schema = RunConfig.model_json_schema()
    as_text = {"type": "string", "pattern": r"\$\{|^([-+.\d][\d.eE+_-]*|[Tt]rue|[Ff]alse)$"}
    for section in [schema, *schema["$defs"].values()]:
        section.pop("required", None)
        section["type"] = ["object", "null"]
        for name, own in section["properties"].items():
            notes = {key: own.pop(key) for key in ("description", "default", "title") if key in own}
            notes = {key: value for key, value in notes.items() if key != "title" and "$ref" not in own}
            section["properties"][name] = notes | (
                own if "$ref" in own else {"anyOf": [*own.get("anyOf", [own]), as_text]}
            )
    schema["$defs"]["EnvChoice"]["type"].append("string")
    schema["properties"]["defaults"] = {"description": "Files to inherit from.", "type": ["string", "array"]}
    spellings = SPELLINGS | {f"{name}.mixed_precision": "policy.precision" for name in ("policy", *ALGORITHMS)}
    for key, usual in spellings.items():
        node, (*sections, name) = schema, key.split(".")
        for section in sections:
            node = node["properties"].setdefault(section, {"properties": {}, "additionalProperties": False})
            node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        usual = usual.format(algorithm="ALGO").replace("grpo.", "ALGO.")
        node["properties"].setdefault(name, {"description": f"Another spelling of `{usual}`."})
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _with_sorted_enums(schema)
    return json.dumps(schema, separators=(",", ":")).replace('"description"', '\n"description"') + "\n"


def _with_sorted_enums(node: Any) -> Any:
    """`typing` caches `Literal[...] | None` whatever the order of its values, so that order is the first importer's."""
    if isinstance(node, list):
        return list(map(_with_sorted_enums, node))
    if not isinstance(node, dict):
        return node
    return {key: sorted(own, key=str) if key == "enum" else _with_sorted_enums(own) for key, own in node.items()}


def _translation(row: KeyRule) -> str:
    targets = ", ".join(f"`{row.placed(target)}`" for target in row.to.split()) or "what happens here by default"
    choices = [f"`{json.dumps(value).strip(chr(34))}`" for value in row.values or () if not isinstance(value, bool)]
    notes = [row.note, f"takes {', '.join(choices)}" * bool(choices)]
    default = "" if row.default in (ABSENT, "") else f"`{json.dumps(row.default)}`"
    return f"| `{row.key}` | {default} | {targets} | {'; '.join(filter(None, notes))} |"


def _by_reason(rows: list[KeyRule]) -> list[str]:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        name = row.key.removeprefix(f"{row.prefix}.") + (
            "" if row.default is ABSENT else f"` other than `{row.default}"
        )
        groups[row.note][row.prefix * (row.key != row.prefix)].append(f"`{name}`")
    lines = {
        note: [f"under `{p}`: " * bool(p) + ", ".join(names) for p, names in own.items()]
        for note, own in groups.items()
    }
    return ["| Why | Keys |", "|---|---|", *(f"| {note} | {'<br>'.join(own)} |" for note, own in lines.items())]


def _keys(name: str) -> str:
    table = load_table(name)
    rows: Any = {
        kind: [row for row in table.rows.values() if row.kind == kind]
        for kind in ("translated", "without effect", "replaced", "unsupported")
    }
    lines = [
        "",
        f"## Keys of {table.title}",
        "",
        "### Translated",
        "",
        "| Key | Its default | Here | Notes |",
        "|---|---|---|---|",
    ]
    lines += map(_translation, sorted(rows["translated"], key=lambda row: row.key))
    lines += ["", "### Without effect on the result", "", *_by_reason(rows["without effect"])]
    if rows["replaced"]:
        lines += ["", "### Replaced by an exact path", "", *_by_reason(rows["replaced"])]
    lines += ["", "### Unsupported", "", "These pass while they are off.", "", *_by_reason(rows["unsupported"])]
    lines += ["", "### Other spellings", "", "| A key that begins | Is read as |", "|---|---|"]
    return "\n".join([*lines, *(f"| `{old}` | `{new}` |" for old, new in table.spellings.items()), ""])


def contents() -> dict[Path, str]:
    heads = {page: (DOCS / page).read_text(encoding="utf-8").partition(MARK)[0] for page in PAGES}
    pages = {DOCS / page: heads[page] + MARK + "".join(map(_keys, tables)) for page, tables in PAGES.items()}
    return pages | {DOCS / "options.md": _options_page(), DOCS / "api.md": api_page(), SCHEMA_FILE: _schema()}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text, encoding="utf-8")
