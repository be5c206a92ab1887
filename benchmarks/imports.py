"""How many recipes in a folder import: python benchmarks/imports.py FOLDER [PATTERN] [-- MORE ARGUMENTS]"""

import io
import sys
from contextlib import chdir, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

from nemo_rl import load_config
from nemo_rl.cli import main as command


def outcome(recipe: Path, arguments: list[str]) -> str | None:
    """Why it fails, if it does. What is written must load."""
    with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()) as said:
        written = Path(folder, "config.yaml")
        if command(["import", str(recipe), "-o", str(written), *arguments]):
            return " ".join(said.getvalue().partition("error: ")[2].split())
        load_config(written.read_text(encoding="utf-8").split()[2], written)
    return None


def main() -> None:
    at = [*sys.argv, "--"].index("--")
    folder, pattern, *_ = *sys.argv[1:at], "*.sh"
    with chdir(folder):
        outcomes = {path: outcome(path, sys.argv[at + 1 :]) for path in sorted(Path().rglob(pattern))}
    for path, reason in outcomes.items():
        print(f"{path}: {reason:.400}\n" if reason else "", end="")
    print(f"{sum(not reason for reason in outcomes.values())} of {len(outcomes)} import")


if __name__ == "__main__":
    main()
