"""What a shell's words expand to. Nothing is run, so a value that takes a command stays marked as unknown."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

from tree_sitter import Node

from nemo_rl.errors import UserError

MAX_CHARACTERS = 1 << 16  # in one value
FIELD = "\0"  # parts the words that one expansion gives
HIDING = str.maketrans("[]", "\ue000\ue001")  # from the parser
_SHOWING = {hidden: shown for shown, hidden in HIDING.items()}
_UNKNOWN = re.compile("\1([0-9a-f]*)\2([0-9a-f]*)\3")  # in hex, which no splitting or quoting can damage
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution", "process_substitution")
_FORM = re.compile(r"\$\{?(#(?=\w))?(\w+|[@*#])(?:\[(@|\*|\d+)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,)?(.*?)\}?", re.DOTALL)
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
    return f"\1{origin.encode().hex()}\2{variable.encode().hex()}\3"


def needs(text: str) -> list[tuple[str, str]]:
    """Where each unknown part comes from, and the variable that holds it, if one does."""
    return [(bytes.fromhex(a).decode(), bytes.fromhex(b).decode()) for a, b in dict.fromkeys(_UNKNOWN.findall(text))]


def source(node: Node) -> str:
    return (node.text or b"").decode()


def line_of(node: Node) -> int:
    return node.start_point.row + 1


class Variables:
    def __init__(self, inherited: Mapping[str, str], fixed: Mapping[str, str]) -> None:
        """The script's own assignments give way to the `fixed`."""
        self.values = {name: [value] for name, value in {**inherited, **fixed}.items()}
        self.exported = set(self.values)
        self._fixed = fixed
        self._is_testing = False

    def assign(self, name: str, items: list[str]) -> None:
        if sum(map(len, items)) + len(items) > MAX_CHARACTERS:
            raise UserError(f"${name} is over {MAX_CHARACTERS} characters, which is too long for a recipe")
        if name not in self._fixed:  # the outermost is the easiest for a user to give
            self.values[name] = [_UNKNOWN.sub(lambda m: f"\1{m[1]}\2{m[2] or name.encode().hex()}\3", i) for i in items]

    @contextmanager
    def apart(self, only_exported: bool = False) -> Iterator[None]:
        """As in another process."""
        values, exported = self.values, self.exported
        kept = exported | {"@"} if only_exported and "*" not in exported else values
        self.values, self.exported = {name: list(values[name]) for name in kept if name in values}, set(exported)
        try:
            yield
        finally:
            self.values, self.exported = values, exported

    def restore(self, earlier: Mapping[str, list[str] | None]) -> None:
        for name, items in earlier.items():
            self.values.pop(name, None)
            self.values |= {} if items is None else {name: items}

    def words(self, nodes: list[Node]) -> list[str]:
        return [word for node in nodes for word in self._expand(node, splits=True).split(FIELD) if word]

    def text(self, node: Node) -> str:
        return self._expand(node, splits=False).replace(FIELD, " ")

    def operand(self, node: Node) -> str:
        """Of a test, which may ask about a variable that is not set."""
        self._is_testing = True
        try:
            return self.text(node)
        finally:
            self._is_testing = False

    def calculate(self, node: Node) -> str:
        text = re.sub(
            r"^\$?\(\(|\)\)$|^\$\[|\]$", "", self._joined(node, False, True, node.start_byte, node.end_byte).strip()
        )
        text = re.sub(r"(?<![\w\x01\x02])[A-Za-z_]\w*", lambda name: self._number(name[0]), text)
        if marks := [match[0] for match in _UNKNOWN.finditer(text)]:
            return "".join(dict.fromkeys(marks))
        with suppress(SyntaxError, ArithmeticError, KeyError, ValueError, MemoryError):
            return str(_calculated(ast.parse(" ".join(text.split()), mode="eval").body))
        return _unknown_at(node)

    def _number(self, name: str) -> str:
        return f"({self.values[name][0]})" if self.values.get(name) else _unset(name)

    def _expand(self, node: Node, splits: bool, quoted: bool = False) -> str:
        if node.type in ("raw_string", "ansi_c_string"):
            return source(node) if quoted else source(node).removeprefix("$")[1:-1]
        if node.type == "string":
            return self._joined(node, False, True, node.start_byte + source(node).index('"') + 1, node.end_byte - 1)
        if node.type not in _EXPANSIONS:
            return self._joined(node, splits, quoted, node.start_byte, node.end_byte)
        if node.type == "arithmetic_expansion" or source(node).lstrip().startswith("$(("):
            return self.calculate(node)
        if node.type.endswith("substitution"):
            return self.values["PWD"][0] if source(node) in ("$(pwd)", "`pwd`") else _unknown_at(node)
        value = self._parameter(node, quoted)
        if len(value) > MAX_CHARACTERS:
            raise UserError(f"{source(node):.40} is over {MAX_CHARACTERS} characters, which is too long for a recipe")
        return re.sub(r"\s+", FIELD, value) if splits else value

    def _joined(self, node: Node, splits: bool, quoted: bool, start: int, end: int) -> str:
        """The node's text between two bytes. The parser's own pieces leave gaps, so only some are taken from it."""
        text, parts = node.text or b"", []
        escaped = r'\\([$`"\\\n])' if quoted else r"\\(.)"
        for inner in [*(own for own in _special(node) if start <= own.start_byte < end), None]:
            plain = text[start - node.start_byte : (inner.start_byte if inner else end) - node.start_byte].decode()
            parts.append(re.sub(escaped, lambda match: match[1].strip("\n"), plain, flags=re.DOTALL))
            if inner:
                own = source(inner)  # within quotes, the parser counts the space before an expansion to it
                parts += [own[: len(own) - len(own.lstrip())], self._expand(inner, splits, quoted)]
                start = inner.end_byte
        return "".join(parts).translate(_SHOWING)

    def _parameter(self, node: Node, quoted: bool) -> str:
        if part := re.fullmatch(r"\$\{(\w+|@):(\d+)(?::(\d+))?\}", source(node).lstrip()):
            return self._slice(part[1], int(part[2]), int(part[3] or MAX_CHARACTERS))
        if not (form := _FORM.fullmatch(source(node).lstrip())) or (form[5] and not form[4]):
            return _unknown_at(node)
        length, name, index, sign, rest = form.groups()
        value = self._lookup(name, index, bool(length))
        start = node.end_byte - 1 - len(rest.encode())

        def argument() -> str:
            return self._joined(node, False, quoted, start, node.end_byte - 1)

        is_set = bool(value) if sign and sign[0] == ":" else value is not None
        if sign and sign[-1] == "+":
            return argument() if is_set else ""
        if sign and sign[-1] in "-=" and not is_set:
            value = argument()
            if sign[-1] == "=":
                self.assign(name, [value])
        if value is None:
            return "" if self._is_testing else _unset(name)
        if not sign or sign[0] in ":-=?" or needs(value):
            return value
        return _edited(value, sign, argument())

    def _slice(self, name: str, start: int, length: int) -> str:
        if name == "@":
            return FIELD.join(self.values["@"][max(start - 1, 0) :][:length])
        value = self.values.get(name, [_unset(name)])[0]
        return value if needs(value) else value[start:][:length]

    def _lookup(self, name: str, index: str | None, length: bool) -> str | None:
        if name == "#":
            name, index, length = "@", "@", True
        if name.isdigit() and name != "0":
            name, index = "@", str(int(name) - 1)
        items = self.values.get("@" if name == "*" else name)
        if name in "@*" and not index:
            index = name
        if index in ("@", "*"):
            return str(len(items or ())) if length else {"@": FIELD, "*": " "}[index].join(items or ())
        value = next(iter((items or [])[int(index or 0) :]), None)
        return str(len(value)) if length and value is not None and not needs(value) else value


def _special(node: Node) -> list[Node]:
    """The outermost quotes and expansions within it."""
    kinds = (*_EXPANSIONS, "string", "raw_string", "ansi_c_string")
    return [own for child in node.children for own in ([child] if child.type in kinds else _special(child))]


def _unset(name: str) -> str:
    return unknown(f"${name}, which is not set", name)


def _unknown_at(node: Node) -> str:
    return unknown(f"`{' '.join(source(node).split()):.80}` on line {line_of(node)}")


def _edited(value: str, sign: str, argument: str) -> str:
    if sign in ("^^", ",,"):
        return value.upper() if sign == "^^" else value.lower()
    if sign[0] == "/":
        old, _, new = argument.partition("/") if argument[:1] != "/" else ("/", "", argument[2:])
        pattern = re.escape(old).replace(r"\*", ".*").replace(r"\[", "[").replace(r"\]", "]")
        return re.sub(pattern, lambda _: new, value, count=sign == "/") if old else value
    lengths = range(len(value) + 1)[:: 1 if len(sign) == 1 else -1]  # of what is cut
    halves = (
        (value[:n], value[n:]) if sign[0] == "#" else (value[len(value) - n :], value[: -n or None]) for n in lengths
    )
    return next((kept for cut, kept in halves if fnmatchcase(cut, argument)), value)


def _calculated(node: ast.expr) -> int:
    match node:
        case ast.Constant(int() as number):
            return number
        case ast.UnaryOp(sign, operand):
            return _ARITHMETIC[type(sign)](_calculated(operand))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_ARITHMETIC[type(sign)](_calculated(left), _calculated(right)))
    raise ValueError(node)
