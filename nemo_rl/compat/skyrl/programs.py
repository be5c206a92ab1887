"""Recognising the main programs of SkyRL's examples by their code. They are parsed, and never run.

Users copy and change these files, so a name proves nothing. A program counts only if its code has a known hash, which
leaves out comments, docstrings, layout, the order of imports, and the environments that it registers.
"""

import ast
import hashlib
from pathlib import Path
from typing import Literal, NamedTuple

from nemo_rl.compat.recipe import View
from nemo_rl.config.files import read_text

Addition = Literal["nothing", "the batch's baseline", "a length penalty"]

# What each program adds to `main_base`, beside environments.
KNOWN: dict[str, Addition] = {
    # main_multiply, main_llm_judge and main_openenv
    "750413f46c0c877ebebc9c803a41e9e7": "nothing",
    "4189b25505c4a615ea419a3924c81600": "nothing",  # in skyrl-train
    # main_openreward
    "8027c0a89ec1f7b9ee42ffe1a27b9d7d": "nothing",
    # main_custom_adv_est
    "810b1d012ac55f6ea04a80b9c324d298": "the batch's baseline",
    "981097b74dc206c1f4d366eccefbaec1": "the batch's baseline",  # in skyrl-train
    # main_tis_dapo
    "2d98d69e31fa25dc218b5f2ce68417b4": "a length penalty",
    "021956b23bb787662beaadd70e44cb22": "a length penalty",  # in skyrl 0.1
    "2c8c8adc1318c78786dad42178e90698": "a length penalty",  # in skyrl-train
}


class Program(NamedTuple):
    """A main program that is known."""

    adds: Addition
    environments: dict[str, str]  # the MODULE:CLASS of each that it registers, by its id


def find_module(name: str, view: View) -> Path | None:
    """Return the file of a module or a script that the recipe names, if it is here."""
    return view.find(name if name.endswith(".py") else name.replace(".", "/") + ".py")


def known_program(view: View) -> Program | None:
    """Return the recipe's main program, if its file is here and its code is known."""
    file = find_module(view["entry_point"], view) if view["entry_point"] else None
    if not file:
        return None
    try:
        code_hash, environments = read_program(read_text(file))
    except (SyntaxError, ValueError, RecursionError):
        return None
    return Program(KNOWN[code_hash], environments) if code_hash in KNOWN else None


def read_program(text: str) -> tuple[str, dict[str, str]]:
    """Return the hash of a program's code, and the environments that it registers."""
    stripper = _Stripper()
    statements = stripper.visit(ast.parse(text)).body
    imports = sorted(ast.unparse(node) for node in statements if isinstance(node, ast.Import | ast.ImportFrom))
    others = [ast.unparse(node) for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)]
    return hashlib.sha256("\n".join([*imports, *others]).encode()).hexdigest()[:32], stripper.environments


class _Stripper(ast.NodeTransformer):
    """Removes docstrings, and each `register(id="...", entry_point="...")`, which it notes in `environments`."""

    def __init__(self) -> None:
        self.environments: dict[str, str] = {}

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        match node.value:
            case ast.Constant(str()):
                return None
            case ast.Call(
                func=ast.Name("register"),
                args=[],
                keywords=[
                    ast.keyword("id", ast.Constant(str() as name)),
                    ast.keyword("entry_point", ast.Constant(str() as reference)),
                ],
            ):
                self.environments[name] = reference
                return None
        return node
