"""From a user's test code to a suite: plain asserts, `check` and `test_` functions, and unittest classes."""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

from drillyard.errors import InputError
from drillyard.sandbox.grading import Statement

FUNCTIONS = re.compile(r"^def +(\w+)", re.MULTILINE)


def statements(source: str, functions: Collection[str], hidden: bool = False) -> list[Statement]:
    """`functions` are those of the code under test."""
    return [Statement(text, is_test, hidden) for text, is_test in _parts(ast.parse(source).body, functions)]


def tested(source: str, functions: Collection[str]) -> tuple[str, ...]:
    """The names that the tests take from the answer: its functions, and others that they call but never define."""
    nodes = list(ast.walk(ast.parse(source)))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return tuple(sorted((used & set(functions)) | (called - own - set(vars(builtins)))))


def without(source: str, names: Collection[str]) -> str:
    """A solution's imports, constants and helper functions."""
    kept = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)
    nodes = [node for node in ast.parse(source).body if isinstance(node, kept)]
    return "\n".join(
        ast.unparse(node)
        for node in nodes
        if getattr(node, "name", None) not in names and not (isinstance(node, ast.Assign) and _calls(node))
    )


def _parts(body: Sequence[ast.stmt], functions: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Each statement, and whether it is a test."""
    body = [inner for node in body for inner in (node.body if isinstance(node, ast.If) and _is_main(node) else [node])]
    whole = "\n".join(map(ast.unparse, body))
    checkers = {node.name for node in body if isinstance(node, ast.FunctionDef) and _checks(node, ())}
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    inlined = ""
    for node in body:
        text = ast.unparse(node)
        match node:
            case ast.FunctionDef(name="check", args=ast.arguments(args=[candidate])) if _calls_to(candidate.arg, node):
                passed = re.search(r"^check\((\w+)\)$", whole, re.MULTILINE)
                inlined = passed[0] if passed else ""
                yield f"{candidate.arg} = {passed[1] if passed else [*functions][-1]}", False
                yield from _parts(node.body, functions)
            case ast.FunctionDef(name=name) if name.startswith("test") and whole.count(f"{name}(") == 1:
                if len(node.args.args) > len(node.args.defaults):
                    raise InputError(f"the test {name} takes arguments, and there are no fixtures. Call it yourself.")
                yield f"{text}\n{name}()", True
            case ast.ClassDef():
                yield text, False
                yield from _methods(node, classes)
            case ast.Expr() if text == inlined or text.startswith("unittest.main("):
                pass
            case ast.ImportFrom(module=module, names=names) if module not in sys.stdlib_module_names and all(
                alias.name in ("*", *functions) and not alias.asname for alias in names
            ):
                pass  # from the answer's own file
            case ast.Assert(test=ast.Constant()):
                pass
            case _:
                yield text, not isinstance(node, ast.FunctionDef) and _checks(node, checkers)


def _methods(node: ast.ClassDef, classes: Mapping[str, ast.ClassDef]) -> Iterator[tuple[str, bool]]:
    """The tests of a class, those that it inherits too."""
    family = [node]
    for member in family:
        family += [base for name in member.bases if (base := classes.get(ast.unparse(name))) and base not in family]
    is_case = any("TestCase" in ast.unparse(base) for member in family for base in member.bases)
    methods = {each.name: each for member in family[::-1] for each in member.body if isinstance(each, ast.FunctionDef)}
    if _skipped(node) or not (is_case or node.name.startswith("Test")):
        return
    yield from [(f"{node.name}.setUpClass()", False)] * is_case
    for name, method in methods.items():
        if name.startswith("test") and not _skipped(method):
            call = f"{node.name}({name!r}).debug()" if is_case else f"{node.name}().{name}()"
            yield f"{call}  # {' '.join(ast.unparse(method.body[-1]).split())}", True


def _is_main(node: ast.If) -> bool:
    return ast.unparse(node.test) == "__name__ == '__main__'"


def _skipped(node: ast.ClassDef | ast.FunctionDef) -> bool:
    return any(re.search(r"\b(skip|expectedFailure)\b", ast.unparse(mark)) for mark in node.decorator_list)


def _checks(node: ast.AST, checkers: Collection[str]) -> bool:
    asserts = any(isinstance(inner, ast.Assert | ast.Raise) for inner in ast.walk(node))
    return asserts or any(_calls_to(name, node) for name in checkers)


def _calls_to(name: str, node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) and ast.unparse(inner.func) == name for inner in ast.walk(node))


def _calls(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))
