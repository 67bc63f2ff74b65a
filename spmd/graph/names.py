"""A name for each value that its user would know: a module's path, a variable, or else an op and its line."""

from __future__ import annotations

import linecache
import re
from collections import Counter

from spmd.errors import Source
from spmd.graph.ir import Graph, Layers, Node, Var
from spmd.rules.ops.elementwise import astype, copy

GRADIENT = "gradient of "
# A parameter's module, past the argument that holds it.
_MODULE = re.compile(r"(?:(?:\w+\.)?params\.)?(.+)\.(?:weight|bias)")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.]*)\s*(?:\[.*\]\s*)?[-+*/@]?=(?!=)")


def names_of(graph: Graph) -> dict[Var, str]:
    """Only gradients share names, since a gradient is the sum of several values."""
    names = {**graph.names, **{var: name for name, var in graph.inputs.items()}}
    modules = {var: found[1] for var, name in names.items() if (found := _MODULE.fullmatch(name))}
    # For a value that is no parameter, the module whose forward pass is at work on it.
    scopes: dict[Var, str] = {}
    counts, nodes = Counter(names.values()), graph.nodes
    results = {var: name for name, var in graph.outputs.items() if name[:1].isalpha() and "." in name}

    for scan in (scan for scan in graph.scans if scan.layers):
        paths = (found[0] for name in graph.inputs if (found := re.search(rf"\w+\.{scan.layers}(?=\.)", name)))
        starts = (x for x in scan.carries if len(graph.types[x.current].shape) > 1 and not scan.reverse)
        names |= {x.current: f"{path}:input" for x, path in zip(starts, paths) if x.current not in names}

    def unique(name: str) -> str:
        counts[name] += 1
        return name if counts[name] == 1 else f"{name}~{counts[name]}"

    def described(node: Node, var: Var, is_last: bool) -> str:
        first = node.inputs[0] if node.inputs else None
        if first in names and (node.op.view or node.op in (astype, copy)):
            for known in (known for known in (modules, scopes) if first in known):
                known[var] = known[first]
            return names[first]
        if own := next((modules[x] for x in node.inputs if x in modules), None):
            scopes[var] = own if re.search(r"\.[-\d]+$", own) else own.rpartition(".")[0] or own
            return unique(f"{own}:{node.op}")
        # An op of the optimizer or the loss has no line of the user's, and goes by what it reads.
        read = "" if node.source or first is None else re.sub(f"^{GRADIENT}.*", "gradients", names.get(first, ""))
        if own := scopes.get(max((x for x in node.inputs if x in scopes), default=-1)) or re.split("[:~]", read)[0]:
            scopes[var] = own
            return unique(f"{own}:{node.op}")
        variable = is_last and len(node.outputs) == 1 and _assigned(node.source)
        return unique(variable or f"{node.op}{f'@{node.source}' * bool(node.source)}")

    for node, following in zip(nodes, (*nodes[1:], None)):
        for var in (var for var in node.outputs if var not in names):
            summed = (x for x in node.inputs if names.get(x, "").startswith(GRADIENT))
            if (original := graph.originals.get(var)) in names:
                names[var] = names[original]
            elif (forward := graph.gradients.get(original or var)) in names:
                names[var] = GRADIENT + names[forward]
            elif node.op.elementwise and (
                term := next((x for x in summed if graph.types[x].shape == graph.types[var].shape), None)
            ):
                names[var] = names[term]
            elif node.backward:
                names[var] = f"part of a gradient through {names.get(node.place, node.source)}"
            else:
                name = described(node, var, not following or following.source != node.source)
                label = graph.labels.get(original or var, "")
                names[var] = unique(label) if ":" in label else results.get(var, name)
    # What a loop carries is known by what a round makes of it.
    for carry in (carry for scan in graph.scans for carry in scan.carries if carry.next in names and not scan.layers):
        names |= dict.fromkeys((carry.start, carry.current), names[carry.next])
    return names


def in_layers(name: str, layers: Layers, part: Layers) -> str:
    return re.sub(rf"\.{layers}(?![-\d])", f".{part}", name)


def _assigned(source: Source | None) -> str:
    found = source and _ASSIGNMENT.match(linecache.getline(source.file, source.line))
    return found[1] if found else ""
