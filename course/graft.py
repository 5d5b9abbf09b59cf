"""Builds the learner's engine in memory: ours, with some of its functions replaced by theirs.

Only the chosen functions are taken from the learner's files, with the helpers and imports that they
use. So a blank or broken function of another exercise does no harm, even in the same file. The code
is compiled under the learner's file name, so tracebacks and debuggers show their own lines.
"""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from course.exercises import EXERCISES, CourseError, Function
from course.source import functions_in, is_blank, parse


class Graft:
    """Making one runs the learner's imports and definitions. Nothing changes until `applied`."""

    def __init__(self, folder: Path, functions: Sequence[Function]) -> None:
        self.folder = folder
        self._replacements: list[tuple[object, str, object]] = []  # an owner, a name and a value
        for module in dict.fromkeys(function.module for function in functions):
            in_module = [function for function in functions if function.module == module]
            with self._finding_added_modules():
                self._take(in_module)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._finding_added_modules())
            for owner, name, value in self._replacements:
                undo.enter_context(mock.patch.object(owner, name, value, create=True))
            yield

    def _take(self, functions: Sequence[Function]) -> None:
        """From one file. The learner's code sees our module's names, and those that it adds."""
        file = functions[0].file_in(self.folder)
        module = import_module(functions[0].module)
        scope = dict(vars(module))
        wanted = {function.name for function in functions}
        for part in _parts_to_take(parse(file), parse(functions[0].our_file), wanted):
            if part.owner is None:
                _execute(part.node, file, scope, scope)
                for name in part.names & wanted:
                    self._replacements.append((module, name, scope[name]))
                continue
            # A method is defined in a class of the same name, and then moved to our class.
            holder = copy(part.owner)
            holder.body = [part.node]
            holder.bases = []
            holder.decorator_list = []
            defined: dict[str, Any] = {}
            _execute(holder, file, scope, defined)
            members = vars(defined[holder.name])
            for name in part.names & members.keys():
                self._replacements.append((scope[holder.name], name, members[name]))

    @contextmanager
    def _finding_added_modules(self) -> Iterator[None]:
        finder = _AddedModules(self.folder)
        sys.meta_path.append(finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)


class _AddedModules(NamedTuple):
    """The last place where Python looks for a module: files that the learner has added."""

    folder: Path

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = self.folder.joinpath(*name.split(".")[:-1])
        return PathFinder.find_spec(name, [str(package)])


class _Part(NamedTuple):
    """A statement at the top of a file, or of one of our classes."""

    owner: ast.ClassDef | None
    node: ast.stmt
    names: set[str]  # that it defines

    @property
    def full_names(self) -> set[str]:
        return {f"{self.owner.name}.{name}" for name in self.names} if self.owner else self.names


def _parts_to_take(theirs: ast.Module, ours: ast.Module, wanted: set[str]) -> list[_Part]:
    """The wanted functions, and all that the learner has added and they use, in file order."""
    classes = {node.name for node in ours.body if isinstance(node, ast.ClassDef)}
    our_names = {name for part in _parts(ours, classes) for name in part.full_names}
    parts = list(_parts(theirs, classes))
    added = [part for part in parts if part.full_names - our_names]
    taken = [part for part in parts if part.full_names & wanted]
    for part in taken:  # which grows, until every name that is used has its definition
        used = _names_used(part.node) | {"*"}
        taken += [other for other in added if other.names & used and other not in taken]
    return [part for part in parts if part in taken]


def _parts(tree: ast.Module, our_classes: set[str]) -> Iterator[_Part]:
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name in our_classes:
            for member in node.body:
                yield _Part(node, member, _names_defined(member))
        else:
            yield _Part(None, node, _names_defined(node))


def _names_defined(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=asname):
            return {asname or name.partition(".")[0]}
        case ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):  # it fills a table
            return {name}
    return {name for child in ast.iter_child_nodes(node) for name in _names_defined(child)}


def _names_used(node: ast.AST) -> set[str]:
    nodes = list(ast.walk(node))
    plain = {each.id for each in nodes if isinstance(each, ast.Name)}
    return plain | {each.attr for each in nodes if isinstance(each, ast.Attribute)}


def _execute(node: ast.stmt, file: Path, scope: dict[str, Any], into: dict[str, Any]) -> None:
    exec(compile(ast.Module([node], type_ignores=[]), str(file), "exec"), scope, into)


def blank_functions(folder: Path, functions: Iterable[Function]) -> dict[Function, str]:
    """Those that the learner has yet to write, each with its file and line."""
    blank = {}
    for function in functions:
        file = function.file_in(folder)
        node = functions_in(parse(file)).get(function.name)
        if node is None:
            raise CourseError(
                f"{file} no longer defines {function.name}. Check its name and its indentation."
            )
        if is_blank(node):
            blank[function] = f"{file}:{node.lineno}"
    return blank


def ignored_changes(folder: Path, functions: Iterable[Function]) -> list[str]:
    """Our functions in the same files that the learner has changed, though no exercise asks to."""
    asked = {function for exercise in EXERCISES for function in exercise.functions}
    changed = []
    for function in {function.module: function for function in functions}.values():
        theirs = functions_in(parse(function.file_in(folder)))
        for name, ours in functions_in(parse(function.our_file)).items():
            is_asked = Function(function.module, name) in asked
            if not is_asked and name in theirs and _code(theirs[name]) != _code(ours):
                changed.append(name)
    return changed


def _code(function: ast.FunctionDef) -> list[str]:
    """Without the docstring, whose indentation an editor may have changed."""
    first = 0 if ast.get_docstring(function) is None else 1
    return [ast.dump(statement) for statement in function.body[first:]]
