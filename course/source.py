"""Finds functions in source files by name, and makes their bodies blank."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from course.exercises import CourseError


def parse(file: Path) -> ast.Module:
    """Python decodes the bytes itself, so whatever it could import is accepted."""
    try:
        source = file.read_bytes()
        compile(source, str(file), "exec")  # finds more than the parser, such as a stray `break`
        return ast.parse(source, str(file))
    except FileNotFoundError:
        raise CourseError(f"{file} is missing. Run `start` again to get it back.") from None
    except (SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError) and error.lineno:
            line = (error.text or "").strip()
            problem = f"{file}:{error.lineno}: syntax error: {error.msg}\n    {line}"
            raise CourseError(problem.rstrip()) from None
        raise CourseError(f"Python cannot read {file} ({error}). Save it as UTF-8.") from None


def functions_in(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """By their names, such as `BlockPool.take`. As in Python, the last definition counts."""
    return dict(_named_functions(tree.body, ""))


def _named_functions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _named_functions(node.body, f"{prefix}{node.name}.")


def with_bodies(source: str, bodies: Mapping[str, str]) -> str:
    """The source with new bodies for the named functions. Their docstrings stay."""
    lines = source.splitlines(keepends=True)
    functions = functions_in(ast.parse(source))
    for name in sorted(bodies, key=lambda name: functions[name].lineno, reverse=True):
        function = functions[name]
        if ast.get_docstring(function) is None:
            raise ValueError(f"{name} needs a docstring, since a learner sees nothing else of it")
        docstring = function.body[0]
        indent = " " * docstring.col_offset
        new_lines = [f"{indent}{line}\n" for line in bodies[name].splitlines()]
        lines[docstring.end_lineno : function.end_lineno] = new_lines
    return "".join(lines)


def is_blank(function: ast.FunctionDef) -> bool:
    """Whether it has only its docstring, and perhaps `pass`, `...` or the line from `start`."""
    for statement in function.body:
        is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        is_filler = ast.unparse(statement).startswith("raise NotImplementedError")
        if not (is_constant or is_filler or isinstance(statement, ast.Pass)):
            return False
    return True
