"""Print the options reference: python docs/write_options.py > docs/options.md"""

import json
from itertools import groupby

from nemo_rl.config.schema import options


def main() -> None:
    print(
        "# Options\n\nGenerated from the options' definitions. [Configuration](configuration.md) says how to set them."
    )
    for section, entries in groupby(options(), lambda entry: entry[0].split(".")[0] if "." in entry[0] else "run"):
        print(f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        for key, field in entries:
            default = (
                "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            )
            choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
            meaning = " ".join(str(field.description).split()) + (f" One of {', '.join(choices)}." * (len(choices) > 1))
            print(f"| `{key}` | {default} | {meaning} |")


if __name__ == "__main__":
    main()
