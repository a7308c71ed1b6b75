"""From a user's test code to a suite: plain asserts, `check` and `test_` functions, and unittest classes."""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterator, Sequence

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
    inlined = {"check"} - set(functions) if any(getattr(node, "name", "") == "check" for node in body) else set()
    for node in body:
        text = ast.unparse(node)
        match node:
            case ast.FunctionDef(name=name, args=ast.arguments(args=[candidate])) if name in inlined:
                passed = re.search(r"^check\((\w+)\)", "\n".join(map(ast.unparse, body)), re.MULTILINE)
                yield f"{candidate.arg} = {passed[1] if passed else [*functions][-1]}", False
                yield from _parts(node.body, functions)
            case ast.FunctionDef(name=name, args=ast.arguments(args=[])) if name.startswith("test"):
                yield f"{text}\n{name}()", True
            case ast.ClassDef(name=name, bases=bases):
                yield text, False
                is_case = any("TestCase" in ast.unparse(base) for base in bases)
                yield from [(f"{name}.setUpClass()", False)] * is_case
                for method in node.body:
                    if isinstance(method, ast.FunctionDef) and method.name.startswith("test"):
                        call = f"{name}({method.name!r}).debug()" if is_case else f"{name}().{method.name}()"
                        yield f"{call}  # {' '.join(ast.unparse(method.body[-1]).split())}", True
            case ast.Expr(value=ast.Call(func=ast.Name(id=name))) if name in inlined:
                pass
            case ast.Expr() if text.startswith("unittest.main("):
                pass
            case ast.ImportFrom(module=module, names=names) if module not in sys.stdlib_module_names and all(
                alias.name in ("*", *functions) and not alias.asname for alias in names
            ):
                pass  # from the answer's own file
            case ast.Assert(test=ast.Constant()):
                pass
            case ast.If() if "__name__" in ast.unparse(node.test):
                pass
            case _:
                yield text, not isinstance(node, ast.FunctionDef) and any(map(_asserts, ast.walk(node)))


def _asserts(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert)


def _calls(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))
