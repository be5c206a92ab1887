"""Print the options reference: python docs/write_options.py > docs/options.md"""

import json
from collections import defaultdict

from pydantic.fields import FieldInfo

from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options


def _cells(field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
    meaning = " ".join(str(field.description).split()) + (f" One of {', '.join(choices)}." * (len(choices) > 1))
    return f"{default} | {meaning}"


def _sections() -> dict[str, list[str]]:
    """A key that several algorithms have alike is listed once."""
    cells, sections = {key: _cells(field) for key, field in options()}, defaultdict(list)
    for key, text in cells.items():
        section, _, name = key.partition(".")
        owners = [other for other in ALGORITHMS if section in ALGORITHMS and cells.get(f"{other}.{name}") == text]
        if len(owners) < 2 or name == "learning_rate":
            sections[section if name else "run"].append(f"| `{key}` | {text} |")
        elif section == owners[0]:
            sections[f"ALGO: any of {', '.join(owners)}"].append(f"| `ALGO.{name}` | {text} |")
    return sections


def main() -> None:
    print(
        "# Options\n\nGenerated from the options' definitions. [Configuration](configuration.md) says how to set them."
    )
    for section, entries in _sections().items():
        print(f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        print("\n".join(entries))


if __name__ == "__main__":
    main()
