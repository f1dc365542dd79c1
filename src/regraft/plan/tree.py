"""A plan as a tree of tensor names, with equal layers and equal siblings folded into one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from regraft.plan.ranges import format_ranges
from regraft.plan.weight import Source, Weight

Node = str | tuple[tuple[str, "Node"], ...]  # a leaf's text, or children by label

_OWN_NAME = "\0"


def format_tree(plan: Mapping[str, Weight]) -> str:
    """Draw the plan. `←` marks a copy and `=` a built tensor. `…` stands for the same layer of the source."""
    root = _folded([(name.split("."), _leaf(name, weight)) for name, weight in plan.items()])
    assert not isinstance(root, str)
    return "\n".join(line for label, node in root for line in _lines(label, node))


def _leaf(name: str, weight: Weight) -> str:
    if not isinstance(weight, Source):
        return f"= {weight}"
    layer = re.search(r"\.\d+\.", name)
    _, same_layer, rest = weight.name.partition(layer[0] if layer else _OWN_NAME)
    return f"← …{rest}" if same_layer else f"← {weight.name}"


def _folded(leaves: list[tuple[list[str], str]]) -> Node:
    if not leaves[0][0]:
        return leaves[0][1]
    branches = defaultdict(list)
    for (first, *rest), text in leaves:
        branches[first].append((rest, text))
    children = {name: _folded(branch) for name, branch in branches.items()}

    # Siblings fold if they are equal, or if they differ only in that each copies the source tensor of its own name.
    same: dict[Node, list[str]] = defaultdict(list)
    for name, child in children.items():
        same[child].append(name)
    alike: dict[Node, list[str]] = defaultdict(list)
    for child, names in same.items():
        alike[_renamed(child, names[0], _OWN_NAME) if len(names) == 1 else child] += names
    return tuple((_label(names), _renamed(child, _OWN_NAME, _label(names))) for child, names in alike.items())


def _renamed(node: Node, old: str, new: str) -> Node:
    if not isinstance(node, str):
        return tuple((label, _renamed(child, old, new)) for label, child in node)
    if not node.startswith("←"):
        return node
    return "".join(new if part == old else part for part in re.split(r"(^← …?|\.)", node))


def _label(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    if all(name.isdecimal() for name in names):
        return f"[{format_ranges(map(int, names))}]"
    stems, _, endings = zip(*(name.rpartition("_") for name in names), strict=True)
    if all(stems) and len(set(endings)) == 1:
        return f"[{','.join(stems)}]_{endings[0]}"
    return f"[{', '.join(names)}]"


def _lines(label: str, node: Node) -> Iterator[str]:
    if isinstance(node, str):
        yield f"{label} {node}"
    elif len(node) == 1:
        yield from _lines(f"{label}/{node[0][0]}", node[0][1])
    else:
        yield f"{label}/"
        for index, child in enumerate(node, 1):
            first, later = ("└── ", "    ") if index == len(node) else ("├── ", "│   ")
            for row, line in enumerate(_lines(*child)):
                yield (later if row else first) + line
