"""Counts the lines of code per op in `rules/ops`, without blank lines, comments, docstrings and imports.

    python benchmarks/rule_lines.py

Rule code is what is left without kernels, gradients, decompositions and test examples: the `@op(...)` and
`ufunc(...)` declarations, and the functions that build or return a `Rule`.
"""

import ast
import json
from pathlib import Path

from spmd.rules import ops
from spmd.rules.op import OPS


def span(node):
    return set(range(node.lineno, node.end_lineno + 1))


def is_call(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in names


def count(path):
    text = path.read_text()
    code = {number for number, line in enumerate(text.splitlines(), 1) if line.strip()[:1] not in ("", "#")}
    rule = set()
    for node in ast.walk(ast.parse(text)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            code -= span(node)
        elif is_call(node, "op", "ufunc") or (
            isinstance(node, ast.FunctionDef)
            and any(
                is_call(inner, "Rule", "Window", "names", "of_shape") for part in node.body for inner in ast.walk(part)
            )
        ):
            rule |= span(node)
    return len(rule & code), len(code)


if __name__ == "__main__":
    counts = {path.name: count(path) for path in Path(ops.__file__).parent.glob("[a-z]*.py")}
    rule, total = map(sum, zip(*counts.values()))
    others = (rule - counts["elementwise.py"][0]) / sum(
        not op.kernel.__module__.endswith("elementwise") for op in OPS.values()
    )
    figures = {
        "rule_lines_per_op": rule / len(OPS),
        "without_elementwise": others,
        "all_lines_per_op": total / len(OPS),
    }
    print(json.dumps({"ops": len(OPS)} | {key: round(value, 1) for key, value in figures.items()}))
