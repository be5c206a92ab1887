"""Shell variables, and what a shell's words expand to.

Nothing is run, so some values cannot be known, such as `$(nproc)`. Such a value is a mark inside the string (see
`unknown`). The mark passes through every expansion, and is an error only if a key that matters ends up with it.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from nemo_rl.errors import UserError

if TYPE_CHECKING:  # tree-sitter is loaded only for a script
    from tree_sitter import Node

MAX_CHARACTERS = 1 << 16  # in one value
FIELD = "\0"  # separates the words that one expansion gives
HIDE_BRACKETS = str.maketrans("[]", "\ue000\ue001")  # from the parser, which stumbles over some
_RESTORE_BRACKETS = {hidden: shown for shown, hidden in HIDE_BRACKETS.items()}
_UNKNOWN = re.compile("\1([0-9a-f]*)\2([0-9a-f]*)\3")  # in hex, which no splitting or quoting can damage
_NOT_SET = ", which is not set"
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution", "process_substitution")
# The groups are: a `#` that asks for the length, the name, an array index, an operator such as `:-`, and its argument.
_PARAMETER = re.compile(
    r"\$\{?(#(?=\w))?(\w+|[@*#])(?:\[(@|\*|\d+)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,)?(.*?)\}?", re.DOTALL
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Pow: lambda a, b: int(float(a) ** b),
    ast.LShift: lambda a, b: int(a * 2.0**b),
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def unknown(origin: str, variable: str = "") -> str:
    """Return the mark for an unknown value. `origin` says where it comes from, and `variable` what holds it."""
    return f"\1{origin.encode().hex()}\2{variable.encode().hex()}\3"


def unknown_parts(text: str) -> list[tuple[str, str]]:
    """Return the origin and the variable of each unknown value in a text. The list is empty if all is known."""
    marks = dict.fromkeys(_UNKNOWN.findall(text))
    return [(bytes.fromhex(origin).decode(), bytes.fromhex(variable).decode()) for origin, variable in marks]


def after_unknowns(text: str) -> str:
    """Return what follows the last unknown value in a text, such as `/train.py` of `$ROOT/train.py`."""
    return text.rpartition("\3")[2]


def is_unset_variable(word: str) -> bool:
    """Return whether a word is nothing but a variable that is not set."""
    return bool(re.fullmatch("\1[^\3]*\3", word)) and unknown_parts(word)[0][0].startswith("$")


def without_unset_variables(text: str) -> str | None:
    """Return a text with each variable that is not set left out, or None if it has any other unknown value."""
    if all(origin.endswith(_NOT_SET) for origin, _ in unknown_parts(text)):
        return _UNKNOWN.sub("", text)
    return None


def source(node: Node) -> str:
    """Return a node's text in the script."""
    return (node.text or b"").decode()


def line_of(node: Node) -> int:
    return node.start_point.row + 1


class Variables:
    """A script's variables, and the expansion of words with them.

    Every value is a list, as an array is. The script's arguments are the variable `@`. A `*` in `exported` stands
    for `set -a`.
    """

    def __init__(
        self, inherited: Mapping[str, str], fixed: Mapping[str, str], substitute: Callable[[Node], str | None]
    ) -> None:
        """`inherited` is the environment. The script's own assignments cannot change a variable in `fixed`.

        `substitute` returns what the commands of a `$(...)` print, or None if that is unknown.
        """
        self._substitute = substitute
        self.values = {name: [value] for name, value in {**inherited, **fixed}.items()}
        self.exported = set(self.values)
        self._fixed = fixed
        self._is_testing = False

    def assign(self, name: str, items: list[str]) -> None:
        if sum(map(len, items)) + len(items) > MAX_CHARACTERS:
            raise UserError(f"${name} is over {MAX_CHARACTERS} characters, which is too long for a recipe")
        if name in self._fixed:
            return

        def with_variable(mark: re.Match[str]) -> str:
            """Name this variable in a mark that has none yet, so that a message can suggest `--set NAME=VALUE`."""
            return f"\1{mark[1]}\2{mark[2] or name.encode().hex()}\3"

        self.values[name] = [_UNKNOWN.sub(with_variable, item) for item in items]

    @contextmanager
    def in_subshell(self, only_exported: bool = False) -> Iterator[None]:
        """Undo the block's assignments after it. With `only_exported`, it sees what a new process would."""
        values = self.values
        exported = self.exported
        visible = exported | {"@"} if only_exported and "*" not in exported else values
        self.values = {name: list(values[name]) for name in visible if name in values}
        self.exported = set(exported)
        try:
            yield
        finally:
            self.values = values
            self.exported = exported

    def restore(self, earlier: Mapping[str, list[str] | None]) -> None:
        """Give variables their earlier values again. None unsets one."""
        for name, items in earlier.items():
            self.values.pop(name, None)
            if items is not None:
                self.values[name] = items

    def words(self, nodes: list[Node]) -> list[str]:
        """Expand nodes into words, splitting unquoted expansions at white space."""
        return [word for node in nodes for word in self._expand(node, splits=True).split(FIELD) if word]

    def text(self, node: Node) -> str:
        """Expand a node into one string, as on the right of an assignment."""
        return self._expand(node, splits=False).replace(FIELD, " ")

    def operand(self, node: Node) -> str:
        """Expand an operand of a test. There a variable that is not set is empty rather than unknown."""
        with self._testing(True):
            return self.text(node)

    @contextmanager
    def _testing(self, is_testing: bool) -> Iterator[None]:
        outer = self._is_testing
        self._is_testing = is_testing
        try:
            yield
        finally:
            self._is_testing = outer

    def calculate(self, node: Node) -> str:
        """Return the value of an arithmetic expression such as `$((a * 2))`, or the marks of what it depends on."""
        text = self._expand_range(node, node.start_byte, node.end_byte, splits=False, quoted=True).strip()
        text = re.sub(r"^\$?\(\(|\)\)$|^\$\[|\]$", "", text)
        text = re.sub(r"(?<![\w\x01\x02])[A-Za-z_]\w*", lambda name: self._number(name[0]), text)
        if marks := [match[0] for match in _UNKNOWN.finditer(text)]:
            return "".join(dict.fromkeys(marks))
        with suppress(SyntaxError, ArithmeticError, KeyError, ValueError, MemoryError):
            return str(_evaluate(ast.parse(" ".join(text.split()), mode="eval").body))
        return _unknown_at(node)

    def _first(self, name: str) -> str:
        return (self.values.get(name) or [_unset(name)])[0]

    def _number(self, name: str) -> str:
        return f"({self.values[name][0]})" if self.values.get(name) else _unset(name)

    def _expand(self, node: Node, splits: bool, quoted: bool = False) -> str:
        """Expand one node. With `splits`, `FIELD` replaces the white space in an unquoted expansion."""
        if node.type == "raw_string" and quoted:  # as in "${A:-'$B'}", where single quotes are only text
            return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda match: self._first(match[1] or match[2]), source(node))
        if node.type in ("raw_string", "ansi_c_string"):
            return source(node) if quoted else source(node).removeprefix("$")[1:-1]
        if node.type == "string":
            start = node.start_byte + source(node).index('"') + 1
            return self._expand_range(node, start, node.end_byte - 1, splits=False, quoted=True)
        if node.type not in _EXPANSIONS:
            return self._expand_range(node, node.start_byte, node.end_byte, splits=splits, quoted=quoted)
        if node.type == "arithmetic_expansion" or source(node).lstrip().startswith("$(("):
            return self.calculate(node)
        if node.type == "process_substitution":
            return _unknown_at(node)
        if node.type == "command_substitution":
            with self._testing(False):
                printed = self._substitute(node)
            value = _unknown_at(node) if printed is None else printed
        else:
            value = self._parameter(node, quoted)
        if len(value) > MAX_CHARACTERS:
            raise UserError(f"{source(node):.40} is over {MAX_CHARACTERS} characters, which is too long for a recipe")
        return re.sub(r"\s+", FIELD, value) if splits else value

    def _expand_range(self, node: Node, start: int, end: int, *, splits: bool, quoted: bool) -> str:
        """Expand a node's text between two byte offsets of the script.

        The parser's child nodes leave gaps, so only quotes and expansions are taken from it. The rest is plain text.
        """
        escape = r'\\([$`"\\\n])' if quoted else r"\\(.)"

        def plain(first: int, last: int) -> str:
            text = (node.text or b"")[first - node.start_byte : last - node.start_byte].decode()
            return re.sub(escape, lambda match: match[1].strip("\n"), text, flags=re.DOTALL)

        parts = []
        position = start
        for inner in _quotes_and_expansions(node):
            if not start <= inner.start_byte < end:
                continue
            written = source(inner)  # within quotes, the parser makes the space before an expansion part of it
            space = written[: len(written) - len(written.lstrip())]
            parts += [plain(position, inner.start_byte), space, self._expand(inner, splits, quoted)]
            position = inner.end_byte
        parts.append(plain(position, end))
        return "".join(parts).translate(_RESTORE_BRACKETS)

    def _parameter(self, node: Node, quoted: bool) -> str:
        """Expand `$name` or `${...}`, with any default, slice or edit."""
        written = source(node).lstrip()
        if part := re.fullmatch(r"\$\{(\w+|@):(\d+)(?::(\d+))?\}", written):
            return self._slice(part[1], int(part[2]), int(part[3] or MAX_CHARACTERS))
        form = _PARAMETER.fullmatch(written)
        if not form or (form[5] and not form[4]):  # an operator that is not followed here
            return _unknown_at(node)
        length, name, index, sign, rest = form.groups()
        value = self._lookup(name, index, bool(length))
        start = node.end_byte - 1 - len(rest.encode())

        def argument() -> str:
            return self._expand_range(node, start, node.end_byte - 1, splits=False, quoted=quoted)

        is_set = bool(value) if sign and sign[0] == ":" else value is not None  # with a colon, empty counts as unset
        if sign and sign[-1] == "+":
            return argument() if is_set else ""
        if sign and sign[-1] in "-=" and not is_set:
            value = argument()
            if sign[-1] == "=":
                self.assign(name, [value])
        if value is None:
            return "" if self._is_testing else _unset(name)
        if not sign or sign[0] in ":-=?" or unknown_parts(value):
            return value
        return _edit(value, sign, argument())

    def _slice(self, name: str, start: int, length: int) -> str:
        if name == "@":
            return FIELD.join(self.values["@"][max(start - 1, 0) :][:length])
        value = self.values.get(name, [_unset(name)])[0]
        return value if unknown_parts(value) else value[start:][:length]

    def _lookup(self, name: str, index: str | None, length: bool) -> str | None:
        """Return a variable's value or one item of it, or with `length` its length. None means that it is not set."""
        if name == "#":
            return str(len(self.values.get("@") or ()))
        if name.isdigit() and name != "0":
            index = str(int(name) - 1)
            name = "@"
        items = self.values.get("@" if name == "*" else name) or []
        if name in ("@", "*") and not index:
            index = name
        if index in ("@", "*"):
            separator = FIELD if index == "@" else " "
            return str(len(items)) if length else separator.join(items)
        position = int(index or 0)
        if position >= len(items):
            return None
        value = items[position]
        return str(len(value)) if length and not unknown_parts(value) else value


def _quotes_and_expansions(node: Node) -> list[Node]:
    """Return the outermost quoted strings and expansions within a node."""
    found = []
    for child in node.children:
        if child.type in (*_EXPANSIONS, "string", "raw_string", "ansi_c_string"):
            found.append(child)
        else:
            found += _quotes_and_expansions(child)
    return found


def _unset(name: str) -> str:
    return unknown(f"${name}{_NOT_SET}", name)


def _unknown_at(node: Node) -> str:
    return unknown(f"`{' '.join(source(node).split()):.80}` on line {line_of(node)}")


def _edit(value: str, sign: str, argument: str) -> str:
    """Change the case (`^^`, `,,`), replace a pattern (`/`), or remove a prefix (`#`) or a suffix (`%`)."""
    if sign in ("^^", ",,"):
        return value.upper() if sign == "^^" else value.lower()
    if sign in ("/", "//"):
        if argument.startswith("/"):  # the slash itself is replaced
            old = "/"
            new = argument[2:]
        else:
            old, _, new = argument.partition("/")
        if not old:
            return value
        pattern = re.escape(old).replace(r"\*", ".*").replace(r"\[", "[").replace(r"\]", "]")
        return re.sub(pattern, lambda _: new, value, count=1 if sign == "/" else 0)
    # A single sign removes the shortest match, and a doubled one the longest.
    lengths = range(len(value) + 1) if len(sign) == 1 else range(len(value), -1, -1)
    for length in lengths:
        if sign[0] == "#" and fnmatchcase(value[:length], argument):
            return value[length:]
        if sign[0] == "%" and fnmatchcase(value[len(value) - length :], argument):
            return value[: len(value) - length]
    return value


def _evaluate(node: ast.expr) -> int:
    """Return the value of an integer expression, with the shell's division. Nothing else is evaluated."""
    match node:
        case ast.Constant(int() as number):
            return number
        case ast.UnaryOp(sign, operand):
            return _ARITHMETIC[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_ARITHMETIC[type(sign)](_evaluate(left), _evaluate(right)))
    raise ValueError(node)
