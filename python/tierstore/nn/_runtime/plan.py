"""Which modules are leased as one, and the groups that this makes of their weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from ... import Group
from .weight import Weight

_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(eq=False)
class Node:
    """A module with streamed weights in or under it. It does not keep the module alive."""

    path: str
    module: weakref.ref[nn.Module]
    children: list[Node]
    own: list[Weight]
    weights: list[Weight]  # its own and those under it, once each
    callable: bool
    has_stack: bool
    is_layer: bool

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def survey(module: nn.Module, dense: Mapping[nn.Module, list[Weight]], path: str = "", is_layer: bool = False) -> Node:
    """Describe a module. `dense` has each module's own weights."""
    is_stack = isinstance(module, _STACKS)
    children = [
        survey(child, dense, f"{path}.{name}" if path else name, is_stack) for name, child in module.named_children()
    ]
    children = [child for child in children if child.weights]
    own = dense.get(module, [])
    return Node(
        path=path,
        module=weakref.ref(module),
        children=children,
        own=own,
        weights=list(dict.fromkeys([*own, *(w for child in children for w in child.weights)])),
        callable=not isinstance(module, _NEVER_CALLED) or type(module).forward is not nn.Module.forward,
        has_stack=is_stack or any(child.has_stack for child in children),
        is_layer=is_layer,
    )


@dataclass
class Plan:
    """Units are leased around their calls. Above them, a module's own weights are leased by
    each operator that reads them, so that no large lease is held while another is needed.
    """

    units: list[Node] = field(default_factory=list)
    above: list[Node] = field(default_factory=list)
    members: dict[str, list[Weight]] = field(default_factory=dict)

    def groups(self) -> list[Group]:
        return [
            Group(name, [part for weight in weights for part in weight.parts()])
            for name, weights in self.members.items()
        ]


def make_plan(root: Node, budget: int) -> Plan:
    """Lease whole layers, unless that leaves no room to fetch one while another runs."""
    plan = Plan()
    users: dict[Weight, list[str]] = {}

    def visit(node: Node) -> None:
        whole = node.is_layer or not node.has_stack
        if node.callable and (not node.children or (whole and node.nbytes <= budget // 3)):
            plan.units.append(node)
            for weight in node.weights:
                users.setdefault(weight, []).append(node.path or "module")
            return
        plan.above.append(node)
        for weight in node.own:
            users.setdefault(weight, []).append(weight.name)
        for child in node.children:
            visit(child)

    visit(root)
    # A tied weight is a group apart, so that each of its users leases nothing of the others'.
    names: dict[tuple[str, ...], str] = {}
    for weight, paths in users.items():
        name = names.setdefault(tuple(paths), paths[0] if len(paths) == 1 else weight.name)
        plan.members.setdefault(name, []).append(weight)
    return plan
