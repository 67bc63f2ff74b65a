"""An op's declaration in words."""

from __future__ import annotations

from typing import NamedTuple

from spmd.rules.op import Op
from spmd.rules.signature import Rule, Signature


class Description(NamedTuple):
    signature: str
    roles: str
    linearity: str
    gradient: str


def describe(op: Op, signature: Signature) -> Description:
    """A signature that depends on the operands is shown as it was bound."""
    rule, is_general = signature.rule, isinstance(op.rule, Rule)
    whole = [n for n in signature.sizes if n not in (*signature.splittable, *rule.windows) and not n.isdigit()]
    reduced = str(rule.reduced).split() if is_general else sorted(signature.reduced)
    roles = {
        f"partial {rule.reduction}": reduced,
        "staged": sorted(signature.staged),
        "halo": list(rule.windows),
        "aligned": list(rule.aligned),
        "whole": whole,
    }
    linear = {"sum": op.linear} if isinstance(op.linear, str) else op.linear
    by_operands: dict[str, list[str]] = {}
    for reduction, operands in linear.items():
        by_operands.setdefault(operands, []).append(reduction)
    return Description(
        " ".join(rule.text.split()) if is_general else str(signature),
        "; ".join(f"{role}: {' '.join(factors)}" for role, factors in roles.items() if factors),
        "; ".join(f"{operands} ({', '.join(kinds)})" for operands, kinds in by_operands.items() if operands),
        "yes" if op.backward else "no",
    )
