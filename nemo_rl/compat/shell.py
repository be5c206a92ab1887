"""The commands that a shell script would run, found by reading it. None of them is run."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from nemo_rl.compat.shell_commands import evaluate_test, output_of, probes_for_an_npu
from nemo_rl.compat.words import HIDE_BRACKETS, Variables, after_unknowns, line_of, source, unknown, unknown_parts
from nemo_rl.config.files import read_text
from nemo_rl.errors import UserError

_MAX_STATEMENTS = 20_000
# Sourced files with such names set up tools, and no variable of a recipe.
_SETS_UP_TOOLS = re.compile(r"activate|conda|bashrc|profile|set_?env|setvars")
# A variable that arithmetic changes, as in `n += 2` or `++n`.
_CHANGED = re.compile(r"([A-Za-z_]\w*)\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")
_REDIRECTS_OUTPUT = re.compile(r"(1|&)?>")

Outcome = bool | str  # whether a command succeeds, or else the marks of the unknown values that this depends on


class Command(NamedTuple):
    """A command that the script would run, with its words expanded."""

    words: list[str]
    line: int


class Exit(NamedTuple):
    """Where a script exits early, and the signs of why."""

    line: int
    empty_variables: list[str]  # those of the test that has led there
    message: str  # what it prints just before, with no variable expanded, as one may hold a secret


class _Jump(Exception):
    """Raised for `exit`, `return`, `break` or `continue`."""

    def __init__(self, keyword: str, line: int) -> None:
        super().__init__(keyword)
        self.keyword = keyword
        self.line = line


class Script:
    """Follows a shell script's variables and control flow, and collects the commands that it would run.

    The method `_TYPE` handles tree-sitter's nodes of that type, such as `_if_statement`. Any other node only has its
    children followed.

    Attributes:
        commands: The commands, in order.
        missing_files: The names of sourced files that are not here.
        exit: Where the script exits early, if it does.
    """

    def __init__(self, path: Path, arguments: Sequence[str], fixed: Mapping[str, str]) -> None:
        builtin = {"0": str(path), "BASH_SOURCE": str(path), "PWD": str(Path.cwd())}
        self._variables = Variables({**os.environ, **builtin}, fixed, self._substitute)
        self._variables.assign("@", list(arguments))
        self._path = path
        self._num_statements = 0
        self._functions: dict[str, Node] = {}
        self._unknown_condition = ""  # the marks of what decides whether the current statement runs, if that is unknown
        self._shadowed: dict[str, list[str] | None] = {}  # the values that the current function's locals hide
        self._printed: list[str | None] | None = None  # the lines of a `$(...)` so far. None stands for an unknown one
        self._now = datetime.now().astimezone()
        self._empty_variables: list[str] = []  # of the last test, until a command other than `echo` runs
        self._echoed: list[str] = []  # since that test or command
        self.commands: list[Command] = []
        self.missing_files: list[str] = []
        self.exit: Exit | None = None

    def read(self, text: str) -> "Script":
        """Follow the script's text, and return this object with its attributes filled in."""
        try:
            self._run(self._parse(text))
        except _Jump as jump:
            self.exit = Exit(jump.line, self._empty_variables, " ".join(self._echoed))
        except RecursionError:
            raise UserError(f"{self._path} is nested too deeply, or calls itself") from None
        return self

    def _parse(self, text: str) -> Node:
        # The parser stumbles over comments in backticks, and over a list or `$(((a + b) * c))` as a variable's default.
        text = re.sub(r"(\$\{\w+:?[-=])\$\(\(((?:[^\n{}]|\$\{\w+\})*?)\)\)\}", r'\1"$((\2))"}', text)
        text = re.sub(r"`#[^`\n]*`", "", text)
        list_as_default = r"(\$\{\w+:?[-=])(\[(?:[^{}$]|\$\w)*\])"
        text = re.sub(list_as_default, lambda match: match[1] + match[2].translate(HIDE_BRACKETS), text)
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode()).root_node
        if root.has_error:
            node = root
            while faulty := next((child for child in node.children if child.has_error), None):
                node = faulty
            raise UserError(f"{self._path}, line {line_of(node)}: this cannot be read as a shell script")
        return root

    def _run(self, node: Node) -> Outcome:
        self._num_statements += 1
        if self._num_statements > _MAX_STATEMENTS:
            raise UserError(f"{self._path} runs over {_MAX_STATEMENTS} statements, which is too many for a recipe")
        handler: Callable[[Node], Outcome] | None = getattr(self, f"_{node.type}", None)
        return handler(node) if handler else self._run_all(node.named_children)

    def _run_all(self, nodes: Sequence[Node]) -> Outcome:
        """Follow statements in order, and return the outcome of the last."""
        outcome: Outcome = True
        for node in nodes:
            if node.type != "comment":
                outcome = self._run(node)
        return outcome

    def _run_conditionally(self, condition: str, nodes: Sequence[Node]) -> str:
        """Follow statements that run only under an unknown condition. Whatever they assign becomes unknown."""
        outer = self._unknown_condition
        self._unknown_condition = condition
        self._run_all(nodes)
        self._unknown_condition = outer
        return condition

    def _substitute(self, node: Node) -> str | None:
        """Return what the commands of a `$(...)` print, or None if any of them cannot be followed."""
        outer = (self._printed, self._unknown_condition, self.commands)
        printed: list[str | None] = []
        self._printed = printed
        self._unknown_condition = ""
        self.commands = []
        try:
            with self._variables.in_subshell(), suppress(_Jump):
                self._run_all(node.named_children)
            is_known = None not in printed and not self.commands
        finally:
            self._printed, self._unknown_condition, self.commands = outer
        return "\n".join(map(str, printed)).rstrip("\n") if is_known else None

    def _print(self, line: str | None) -> None:
        if self._printed is not None:
            self._printed.append(None if self._unknown_condition else line)

    def _variable_assignment(self, node: Node) -> Outcome:
        name, sign, *given = node.children
        variables = self._variables
        name_text = source(name).partition("[")[0]
        is_array = bool(given) and given[0].type == "array"
        if is_array:
            items = variables.words([child for child in given[0].named_children if child.type != "comment"])
        else:
            items = ["".join(map(variables.text, given))]
            if "=~" in source(node):  # only an unquoted tilde is the home folder
                items = [re.sub("^~(?=/|$)", lambda _: str(Path.home()), items[0])]
        if self._unknown_condition or name.type == "subscript":
            condition = self._unknown_condition or unknown(f"the assignment on line {line_of(node)}")
            items = [item + condition for item in items]
        if source(sign) == "+=" and (old := variables.values.get(name_text)):
            items = old + items if is_array else [old[0] + items[0], *old[1:]]
        variables.assign(name_text, items)
        return True

    def _declaration_command(self, node: Node) -> Outcome:
        """Follow `export`, `local`, `declare` or `readonly`."""
        keyword = node.children[0].type
        words = [source(child) for child in node.named_children]
        for child in node.named_children:
            name = source(child.child_by_field_name("name") or child)
            if keyword == "export" or "-x" in words:
                self._variables.exported.add(name)
            elif "-g" not in words and keyword != "readonly":
                self._shadowed.setdefault(name, self._variables.values.get(name))
        return self._run_all(node.named_children)

    def _make_unknown(self, names: Iterable[str], node: Node) -> None:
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
        body = node.children_by_field_name("body")
        known = len(self._printed or ())
        outcome = self._run_all(body)
        redirects = [source(child) for child in node.children if child not in body]
        if self._printed and self._printed[known:] and any(map(_REDIRECTS_OUTPUT.match, redirects)):
            # After `a && b`, the parser does not say which of the commands is redirected.
            self._printed[known:] = [] if body[0].type == "command" else [None]
        return outcome

    def _pipeline(self, node: Node) -> Outcome:
        self._print(None)
        return self._run_all(node.named_children)

    def _file_redirect(self, node: Node) -> Outcome:
        self._print(None)  # as in `$(< FILE)`
        return True

    def _subshell(self, node: Node) -> Outcome:
        with self._variables.in_subshell(), suppress(_Jump):
            return self._run_all(node.named_children)
        return unknown(f"the subshell on line {line_of(node)}")

    def _negated_command(self, node: Node) -> Outcome:
        return _negated(self._run_all(node.named_children))

    def _compound_statement(self, node: Node) -> Outcome:
        """Follow `{ ... }`, or the arithmetic command `(( ... ))`."""
        if not source(node).startswith("(("):
            return self._run_all(node.named_children)
        self._make_unknown(_changed_by(source(node)), node)
        value = self._variables.calculate(node)
        return value if unknown_parts(value) else value != "0"

    def _list(self, node: Node) -> Outcome:
        """Follow `a && b` or `a || b`."""
        first, sign, second = (child for child in node.children if child.type != "comment")
        if sign.type == "&&" and _is_a_guard(first, second):
            return self._source_if_there(second)
        outcome = self._run(first)
        if isinstance(outcome, bool):
            runs_second = outcome if sign.type == "&&" else not outcome
            return self._run(second) if runs_second else outcome
        # In `cd DIR && python ...` the first command is taken to succeed, unless that would end the script.
        is_a_step = sign.type == "&&" and second.type == "command" and source(second).split()[0] != "exit"
        if is_a_step and self._printed is None:
            return self._run(second)
        return self._run_conditionally(outcome, [second])

    def _source_if_there(self, command: Node) -> Outcome:
        """Source a file if it exists. The script's own test cannot serve, as we also look beside the script."""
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
            outcome = self._run_all([part for part in parts if part.start_byte < then])
            if isinstance(outcome, str):
                return self._run_conditionally(outcome, [*body, *others[index:]])
            if outcome:
                return self._run_all(body)
        return True

    def _case_statement(self, node: Node) -> Outcome:
        value = self._variables.operand(node.named_children[0])
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            if unknown_parts(value):
                self._run_conditionally(_marks(value), body)
            elif any(fnmatchcase(value, self._variables.text(pattern)) for pattern in patterns):
                return self._run_all(body)
        return True

    def _for_statement(self, node: Node) -> Outcome:
        values = node.children_by_field_name("value")
        for item in self._variables.words(values) if values else self._variables.values["@"]:
            is_a_range = re.search(r"\{.*(\.\.|,).*\}", item)
            self._variables.assign(source(node.named_children[0]), [unknown(f"`{item}`") if is_a_range else item])
            if not self._run_loop_body(node.children_by_field_name("body")):
                break
        return True

    def _run_loop_body(self, body: Sequence[Node]) -> bool:
        """Follow one pass through a loop's body, and return whether the loop goes on."""
        try:
            self._run_all(body)
        except _Jump as jump:
            if jump.keyword not in ("break", "continue"):
                raise
            return jump.keyword == "continue"
        return True

    def _while_statement(self, node: Node) -> Outcome:
        if self._run_all(node.children_by_field_name("condition")) is False and node.children[0].type == "while":
            return True
        return self._c_style_for_statement(node)

    def _c_style_for_statement(self, node: Node) -> Outcome:
        return self._run_conditionally(unknown(f"the loop on line {line_of(node)}"), node.named_children[-1:])

    def _test_command(self, node: Node) -> Outcome:
        def operands(part: Node) -> list[str]:
            """Flatten an expression into its words, because the parser groups `-a` and `-o` wrongly."""
            if part.type in ("unary_expression", "binary_expression"):
                return [word for child in part.children for word in operands(child)]
            return [self._variables.operand(part)]

        names = dict.fromkeys(re.findall(r"\$\{?([A-Za-z_]\w*)", source(node)))
        self._empty_variables = [name for name in names if not any(self._variables.values.get(name) or ())]
        self._echoed = []
        words = [word for child in node.named_children for word in operands(child)]
        outcome = _marks("".join(words)) or evaluate_test(words)
        return unknown(f"the test on line {line_of(node)}") if outcome is None else outcome

    def _command(self, node: Node) -> Outcome:
        variables = self._variables
        parts = node.children_by_field_name("name") + node.children_by_field_name("argument")
        name, *arguments = variables.words(parts) or [":"]
        # In `NAME=VALUE command`, the assignment holds for that command alone.
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        assigned = [source(assignment.children[0]) for assignment in assignments]
        earlier = {key: variables.values.get(key) for key in assigned}
        self._run_all(assignments)
        added = set(earlier) - variables.exported
        variables.exported |= added
        outcome = self._run_command(name, arguments, node)
        variables.exported -= added
        variables.restore(earlier)
        return outcome

    def _run_command(self, name: str, arguments: list[str], node: Node) -> Outcome:
        """Follow a function, a sourced file, another script or a builtin, and record any other command."""
        line = line_of(node)
        if name in ("exit", "return", "break", "continue") and not self._unknown_condition:
            raise _Jump(name, line)
        if name == "echo":
            self._echoed += [source(word).strip("\"'") for word in node.children_by_field_name("argument")]
        else:
            self._empty_variables = []
            self._echoed = []
        if probes_for_an_npu([name, *arguments]):
            return False
        if name in self._functions:
            outer = self._shadowed
            self._shadowed = {}
            self._call(self._functions[name], arguments)
            self._variables.restore(self._shadowed)
            self._shadowed = outer
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
        elif name in ("bash", "sh") and arguments and (file := self._find_file(arguments[0])):
            self._run_in_new_shell(read_text(file), arguments[1:], file)
        elif {"bash", "sh"} & {name, *arguments} and arguments[-2:-1] in (["-c"], ["-lc"]):
            self._run_in_new_shell(arguments[-1], [])
        elif not self._run_builtin(name, arguments, node):
            self.commands.append(Command([name, *arguments], line))
            return unknown(f"whether the command on line {line} succeeds")
        return name != "false"

    def _run_builtin(self, name: str, arguments: list[str], node: Node) -> bool:
        """Follow a builtin that affects variables, and return whether the command is a builtin that we know."""
        variables = self._variables
        match [name, *arguments]:
            case ["shift", *_]:
                count = int(arguments[0]) if "".join(arguments).isdigit() else 1
                del variables.values["@"][:count]
            case ["set", "--", *rest]:
                variables.assign("@", rest)
            case ["set", flags, *_] if re.fullmatch(r"[-+]\w*a\w*", flags):
                if flags.startswith("-"):
                    variables.exported.add("*")
                else:
                    variables.exported.discard("*")
            case ["eval", *_] if not unknown_parts("".join(arguments)):
                self._run(self._parse(" ".join(arguments)))
            case ["let", *_]:
                self._make_unknown(_changed_by(" ".join(arguments)), node)
            case ["read" | "mapfile" | "readarray", *names]:
                self._make_unknown(filter(str.isidentifier, names), node)
            case ["printf", "-v", variable, *_]:
                self._make_unknown([variable], node)
            case ["echo" | "printf", *_]:
                has_options = name == "printf" or any(re.fullmatch("-[neE]+", word) for word in arguments[:1])
                self._print(None if has_options else " ".join(arguments))
            case [":" | "true" | "false", *_]:
                pass
            case _:
                return self._printed is not None and self._run_in_substitution(name, arguments)
        return True

    def _run_in_substitution(self, name: str, arguments: list[str]) -> bool:
        """Follow a command that finds a path or the time, and return whether it is one that we know."""
        folder = self._variables.values.get("PWD", [""])[0]
        if self._unknown_condition or not folder or unknown_parts("".join([folder, *arguments])):
            return False
        match [name, *(word for word in arguments if word != "--")]:
            case ["cd", path] if os.path.isdir(Path(folder, path)):  # noqa: PTH112 (Path raises for a long name)
                self._variables.assign("PWD", [os.path.normpath(Path(folder, path))])
                return True
        line = output_of([name, *arguments], folder, self._now)
        self._print(line)
        return line is not None

    def _source(self, name: str, arguments: list[str]) -> None:
        shown = after_unknowns(name).rpartition("/")[2]
        if _SETS_UP_TOOLS.search(shown):
            return
        if file := self._find_file(name):
            outer = {"BASH_SOURCE": self._variables.values.get("BASH_SOURCE")}
            self._variables.assign("BASH_SOURCE", [str(file)])
            self._call(self._parse(read_text(file)), arguments or self._variables.values["@"])
            self._variables.restore(outer)
        elif not self._unknown_condition:
            self.missing_files.append(shown)

    def _run_in_new_shell(self, text: str, arguments: list[str], file: Path | None = None) -> None:
        with self._variables.in_subshell(only_exported=True), suppress(_Jump):
            if file:
                self._variables.restore({"0": [str(file)], "BASH_SOURCE": [str(file)]})
            self._call(self._parse(text), arguments)

    def _call(self, body: Node, arguments: list[str]) -> None:
        """Follow a function's body or a whole file, with these arguments."""
        outer = self._variables.values["@"]
        self._variables.values["@"] = arguments
        try:
            self._run(body)
        except _Jump as jump:
            if jump.keyword == "exit":
                raise
        self._variables.values["@"] = outer

    def _find_file(self, name: str) -> Path | None:
        """Return a file that the script names, from the working folder or from beside the script."""
        if unknown_parts(name):  # most often the root of the checkout
            name = after_unknowns(name).lstrip("/")
        return next(filter(os.path.isfile, (Path(name), self._path.parent / name)), None)


def _is_a_guard(test: Node, command: Node) -> bool:
    """Return whether these are the two halves of `[ -f FILE ] && source FILE`."""
    return source(test).startswith("[ -f") and source(command).startswith(("source ", ". "))


def _changed_by(arithmetic: str) -> list[str]:
    """Return the variables that an arithmetic expression assigns to."""
    return [before or after for before, after in _CHANGED.findall(arithmetic)]


def _marks(text: str) -> str:
    """Return only the marks of a text's unknown values."""
    return "".join(unknown(origin, variable) for origin, variable in unknown_parts(text))


def _negated(outcome: Outcome) -> Outcome:
    return not outcome if isinstance(outcome, bool) else outcome
