"""The commands that a shell script would run, found by reading it. None of them is run."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from nemo_rl.compat.words import HIDING, Variables, line_of, needs, source, unknown
from nemo_rl.config.files import read_text
from nemo_rl.errors import UserError

_MAX_STATEMENTS = 20_000
_SETS_UP_TOOLS = re.compile(r"activate|conda|bashrc|profile|set_?env|setvars")  # and no variable of a recipe
_CHANGED = re.compile(r"([A-Za-z_]\w*)\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")  # by arithmetic
_COMPARISONS = {"-eq": [0], "-ne": [-1, 1], "-lt": [-1], "-le": [-1, 0], "-gt": [1], "-ge": [0, 1]}

Outcome = bool | str  # whether a command succeeds, or else the marks of what that depends on


class Command(NamedTuple):
    words: list[str]
    line: int


class _Leave(Exception):
    """`exit`, `return`, `break` or `continue`, and its line."""


class Script:
    def __init__(self, path: Path, arguments: Sequence[str], fixed: Mapping[str, str]) -> None:
        own = {"0": str(path), "BASH_SOURCE": str(path), "PWD": str(Path.cwd())}
        self._variables = Variables({**os.environ, **own}, fixed)
        self._variables.assign("@", list(arguments))
        self._path, self._statements = path, 0
        self._functions: dict[str, Node] = {}
        self._doubt = ""  # what it depends on whether the present statement runs at all
        self._shadowed: dict[str, list[str] | None] = {}  # by the present function's local variables
        self.commands: list[Command] = []
        self.missing_files: list[str] = []
        self.exit_line: int | None = None

    def read(self, text: str) -> "Script":
        try:
            self._run(self._parse(text))
        except _Leave as leave:
            self.exit_line = leave.args[1]
        except RecursionError:
            raise UserError(f"{self._path} is nested too deeply, or calls itself") from None
        return self

    def _parse(self, text: str) -> Node:
        # The parser stumbles over comments in backticks, and over a list as a variable's default.
        text = re.sub(r"`#[^`\n]*`", "", text)
        text = re.sub(r"(\$\{\w+:?[-=])(\[[^{}$]*\])", lambda match: match[1] + match[2].translate(HIDING), text)
        root = node = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode()).root_node
        while faulty := next((child for child in node.children if child.has_error), None):
            node = faulty
        if root.has_error:
            raise UserError(f"{self._path}, line {line_of(node)}: this cannot be read as a shell script")
        return root

    def _run(self, node: Node) -> Outcome:
        self._statements += 1
        if self._statements > _MAX_STATEMENTS:
            raise UserError(f"{self._path} runs over {_MAX_STATEMENTS} statements, which is too many for a recipe")
        handler: Callable[[Node], Outcome] | None = getattr(self, f"_{node.type}", None)
        return handler(node) if handler else self._each(node.named_children)

    def _each(self, nodes: Sequence[Node]) -> Outcome:
        return [True, *(self._run(node) for node in nodes if node.type != "comment")][-1]

    def _perhaps(self, doubt: str, nodes: Sequence[Node]) -> str:
        """Whatever these assign is unknown."""
        outer, self._doubt = self._doubt, doubt
        self._each(nodes)
        self._doubt = outer
        return doubt

    def _variable_assignment(self, node: Node) -> Outcome:
        name, sign, *given = node.children
        variables, name_text = self._variables, source(name).partition("[")[0]
        is_array = bool(given) and given[0].type == "array"
        if is_array:
            items = variables.words([child for child in given[0].named_children if child.type != "comment"])
        else:
            items = ["".join(map(variables.text, given))]
            items = [re.sub("^~(?=/|$)", lambda _: str(Path.home()), items[0])] if source(node).count("=~") else items
        if self._doubt or name.type == "subscript":
            doubt = self._doubt or unknown(f"the assignment on line {line_of(node)}")
            items = [item + doubt for item in items]
        if source(sign) == "+=" and (old := variables.values.get(name_text)):
            items = old + items if is_array else [old[0] + items[0], *old[1:]]
        variables.assign(name_text, items)
        return True

    def _declaration_command(self, node: Node) -> Outcome:
        variables, keyword = self._variables, node.children[0].type
        for child in node.named_children:
            name = source(child.child_by_field_name("name") or child)
            if keyword == "export" or "-x" in map(source, node.named_children):
                variables.exported.add(name)
            elif "-g" not in map(source, node.named_children) and keyword != "readonly":
                self._shadowed.setdefault(name, variables.values.get(name))
        return self._each(node.named_children)

    def _forget(self, names: Iterable[str], node: Node) -> None:
        for name in names:
            self._variables.assign(name, [unknown(f"the assignment on line {line_of(node)}")])

    def _unset_command(self, node: Node) -> Outcome:
        for name in self._variables.words(node.named_children):
            self._variables.values.pop(name, None)
        return True

    def _function_definition(self, node: Node) -> Outcome:
        self._functions[source(node.named_children[0])] = node.named_children[-1]
        return True

    def _redirected_statement(self, node: Node) -> Outcome:
        return self._each(node.children_by_field_name("body"))

    def _subshell(self, node: Node) -> Outcome:
        with self._variables.apart(), suppress(_Leave):
            return self._each(node.named_children)
        return unknown(f"the subshell on line {line_of(node)}")

    def _negated_command(self, node: Node) -> Outcome:
        return _negated(self._each(node.named_children))

    def _compound_statement(self, node: Node) -> Outcome:
        if not source(node).startswith("(("):
            return self._each(node.named_children)
        self._forget((a or b for a, b in _CHANGED.findall(source(node))), node)
        value = self._variables.calculate(node)
        return value if needs(value) else value != "0"

    def _list(self, node: Node) -> Outcome:
        first, sign, second = (child for child in node.children if child.type != "comment")
        if sign.type == "&&" and _is_a_guard(first, second):
            return self._source_if_there(second)
        if isinstance(outcome := self._run(first), bool):
            return self._run(second) if outcome == (sign.type == "&&") else outcome
        # What a command hangs on, such as a `cd`, is taken to succeed, unless that would end the script.
        if sign.type == "&&" and second.type == "command" and source(second).split()[0] != "exit":
            return self._run(second)
        return self._perhaps(outcome, [second])

    def _source_if_there(self, command: Node) -> Outcome:
        """In place of the script's own test, since `source` also looks beside the script."""
        known = len(self.missing_files)
        self._run(command)
        del self.missing_files[known:]
        return True

    def _if_statement(self, node: Node) -> Outcome:
        others = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        for index, branch in enumerate([node, *others]):
            parts = [child for child in branch.named_children if child not in others]
            then = next((child.start_byte for child in branch.children if child.type == "then"), 0)
            body = [part for part in parts if part.start_byte > then]
            if isinstance(outcome := self._each([part for part in parts if part.start_byte < then]), str):
                return self._perhaps(outcome, [*body, *others[index:]])
            if outcome:
                return self._each(body)
        return True

    def _case_statement(self, node: Node) -> Outcome:
        value = self._variables.operand(node.named_children[0])
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            if needs(value):
                self._perhaps(_marks(value), body)
            elif any(fnmatchcase(value, self._variables.text(pattern)) for pattern in patterns):
                return self._each(body)
        return True

    def _for_statement(self, node: Node) -> Outcome:
        values = node.children_by_field_name("value")
        for item in self._variables.words(values) if values else self._variables.values["@"]:
            is_a_range = re.search(r"\{.*(\.\.|,).*\}", item)
            self._variables.assign(source(node.named_children[0]), [unknown(f"`{item}`") if is_a_range else item])
            if not self._goes_on(node.children_by_field_name("body")):
                break
        return True

    def _goes_on(self, body: Sequence[Node]) -> bool:
        try:
            self._each(body)
        except _Leave as leave:
            if leave.args[0] not in ("break", "continue"):
                raise
            return bool(leave.args[0] == "continue")
        return True

    def _while_statement(self, node: Node) -> Outcome:
        if self._each(node.children_by_field_name("condition")) is False and node.children[0].type == "while":
            return True
        return self._c_style_for_statement(node)

    def _c_style_for_statement(self, node: Node) -> Outcome:
        return self._perhaps(unknown(f"the loop on line {line_of(node)}"), node.named_children[-1:])

    def _test_command(self, node: Node) -> Outcome:
        def operands(own: Node) -> list[str]:  # in a row, as the parser groups `-a` and `-o` wrongly
            if own.type in ("unary_expression", "binary_expression"):
                return [word for child in own.children for word in operands(child)]
            return [self._variables.operand(own)]

        words = [word for child in node.named_children for word in operands(child)]
        outcome = _marks("".join(words)) or _test(words)
        return unknown(f"the test on line {line_of(node)}") if outcome is None else outcome

    def _command(self, node: Node) -> Outcome:
        variables, parts = self._variables, node.children_by_field_name("name")
        name, *arguments = variables.words(parts + node.children_by_field_name("argument")) or [":"]
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        earlier = {key: variables.values.get(key) for key in (source(own.children[0]) for own in assignments)}
        self._each(assignments)  # which hold for this command alone
        added = set(earlier) - variables.exported
        variables.exported |= added
        outcome = self._do(name, arguments, node)
        variables.exported -= added
        variables.restore(earlier)
        return outcome

    def _do(self, name: str, arguments: list[str], node: Node) -> Outcome:
        line = line_of(node)
        if name in ("exit", "return", "break", "continue") and not self._doubt:
            raise _Leave(name, line)
        if name in self._functions:
            outer, self._shadowed = self._shadowed, {}
            self._call(self._functions[name], arguments)
            self._variables.restore(self._shadowed)
            self._shadowed = outer
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
        elif name in ("bash", "sh") and arguments and (file := self._find(arguments[0])):
            self._start(read_text(file), arguments[1:])
        elif {"bash", "sh"} & {name, *arguments} and arguments[-2:-1] in (["-c"], ["-lc"]):
            self._start(arguments[-1], [])
        elif not self._builtin(name, arguments, node):
            self.commands.append(Command([name, *arguments], line))
            return unknown(f"whether the command on line {line} succeeds")
        return name != "false"

    def _builtin(self, name: str, arguments: list[str], node: Node) -> bool:
        """Whether it is one of those that are followed."""
        variables = self._variables
        match [name, *arguments]:
            case ["shift", *_]:
                del variables.values["@"][: int(arguments[0]) if "".join(arguments).isdigit() else 1]
            case ["set", "--", *rest]:
                variables.assign("@", rest)
            case ["set", flags, *_] if re.fullmatch(r"[-+]\w*a\w*", flags):
                (variables.exported.add if flags[0] == "-" else variables.exported.discard)("*")
            case ["eval", *_] if not needs("".join(arguments)):
                self._run(self._parse(" ".join(arguments)))
            case ["let", *_]:
                self._forget((a or b for a, b in _CHANGED.findall(" ".join(arguments))), node)
            case ["read" | "mapfile" | "readarray", *names]:
                self._forget(filter(str.isidentifier, names), node)
            case ["printf", "-v", variable, *_]:
                self._forget([variable], node)
            case _:
                return name in (":", "true", "false", "echo", "printf")
        return True

    def _source(self, name: str, arguments: list[str]) -> None:
        if _SETS_UP_TOOLS.search(shown := name.rpartition("\3")[2].rpartition("/")[2]):
            return
        if file := self._find(name):
            self._call(self._parse(read_text(file)), arguments or self._variables.values["@"])
        elif not self._doubt:
            self.missing_files.append(shown)

    def _start(self, text: str, arguments: list[str]) -> None:
        with self._variables.apart(only_exported=True), suppress(_Leave):
            self._call(self._parse(text), arguments)

    def _call(self, body: Node, arguments: list[str]) -> None:
        outer, self._variables.values["@"] = self._variables.values["@"], arguments
        try:
            self._run(body)
        except _Leave as leave:
            if leave.args[0] == "exit":
                raise
        self._variables.values["@"] = outer

    def _find(self, name: str) -> Path | None:
        if needs(name):  # most often `$(dirname "$0")`
            name = name.rpartition("\3")[2].lstrip("/")
        return next(filter(os.path.isfile, (Path(name), self._path.parent / name)), None)


def _is_a_guard(test: Node, command: Node) -> bool:
    """As in `[ -f FILE ] && source FILE`."""
    return source(test).startswith("[ -f") and source(command).startswith(("source ", ". "))


def _marks(text: str) -> str:
    return "".join(unknown(*need) for need in needs(text))


def _negated(outcome: Outcome) -> Outcome:
    return not outcome if isinstance(outcome, bool) else outcome


def _test(words: list[str]) -> bool | None:
    for signs, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        if at := next((index for index, word in enumerate(words) if word in signs), None):
            sides = [_test(words[:at]), _test(words[at + 1 :])]
            return None if None in sides else combine(sides)
    match words:
        case ["!", *rest]:
            return None if (outcome := _test(rest)) is None else not outcome
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case ["-e" | "-f" | "-d", name]:
            return os.path.exists(name)  # noqa: PTH110 (Path raises for a long name)
        case [text, "=" | "==" | "!=" as sign, pattern]:
            return fnmatchcase(text, pattern) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            with suppress(ValueError):
                return (int(left) > int(right)) - (int(left) < int(right)) in _COMPARISONS[sign]
    return None
