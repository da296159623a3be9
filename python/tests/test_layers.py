"""Holds the package's modules to their layers."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import tierstore

ROOT = Path(tierstore.__file__).parents[1]
FILES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p
    for p in (ROOT / "tierstore").rglob("*.py")
}


def imports(module):
    """What the module imports when it runs, in functions too."""
    path = FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    nodes = [ast.parse(path.read_text())]
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            continue
        nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)


def test_no_imports_run_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in FILES}).static_order()
    assert set(order) >= set(FILES)


@pytest.mark.parametrize(
    ("layer", "barred"),
    [
        ("tierstore._", ("tierstore.nn", "transformers")),
        ("tierstore.nn._runtime", ("tierstore.nn._adapters", "tierstore.nn._bind", "transformers")),
        ("tierstore.nn._convert", ("tierstore.nn._adapters", "tierstore.nn._runtime", "transformers")),
        ("tierstore.nn._adapters", ("tierstore.nn._bind",)),
    ],
)
def test_a_layer_imports_nothing_above_it(layer, barred):
    modules = [module for module in FILES if module.startswith(layer)]
    assert modules
    assert not [(module, name) for module in modules for name in imports(module) if name.startswith(barred)]
