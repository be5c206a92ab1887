"""Each option is read by the library, and is set by a test."""

import ast
import re
from pathlib import Path

from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import options
from nemo_rl.config.section import Section

ROOT = Path(__file__).parents[2]
# They name keys without acting on them.
ONLY_TALK = ("compat", "notices.py", "idle_methods.py", "changes.py", "compose.py", "advice.py")
ALWAYS_A_NOTICE = {
    "data.prefetch_factor",
    "data.pin_memory",
    "data.tokenization.padding_side",
    "generation.length_penalty",
    "generation.early_stopping",
    "checkpoint.map_location",
}
NEEDS_THE_INTERNET = {"logger.trackio.space_id"}


def names_read():
    """Attributes, parameters (which formulas are given by name) and texts that are one name."""
    names = set()
    for path in (ROOT / "nemo_rl").rglob("*.py"):
        for node in [] if set(path.parts) & set(ONLY_TALK) else ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                names.add(node.attr)
            elif isinstance(node, ast.arg | ast.Constant):
                names.add(node.arg if isinstance(node, ast.arg) else node.value)
    return names


def absent(names, section=RunConfig):
    return {key for key, _ in options(section) if key.rpartition(".")[2] not in names}


def test_every_option_is_read():
    class WithOneMore(Section):
        seed: int = 0
        never_read: int = 0

    names = names_read()
    assert absent(names, WithOneMore) == {"never_read"}
    assert absent(names) <= ALWAYS_A_NOTICE


def test_every_option_is_set_by_a_test():
    files = [path for path in (ROOT / "tests").rglob("*.py") if path != Path(__file__)]
    assert absent(set(re.findall(r"\w+", " ".join(path.read_text() for path in files)))) == NEEDS_THE_INTERNET
