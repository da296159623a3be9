"""Holds the package to its public names and signatures. See docs/contributing.md."""

import ast
import dataclasses
import inspect
import os
import textwrap
from pathlib import Path

import tierstore
import tierstore.nn

PIN = Path(__file__).parent / "pins" / "api.txt"


def ours(cls):
    return cls.__module__.partition(".")[0] == "tierstore"


def public(cls):
    return not ours(cls) or cls.__name__ in tierstore.__all__


def function_facts(name, function):
    """A line a parameter, so that an optional one can be added. Annotations print differently by Python version."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}() requires ({', '.join(required)})"
    for position, p in enumerate(parameters):
        fact = {
            p.POSITIONAL_ONLY: f"argument {position}",
            p.POSITIONAL_OR_KEYWORD: f"argument {position} {p.name}",
            p.VAR_POSITIONAL: f"arguments from {position}",
            p.KEYWORD_ONLY: f"keyword {p.name}",
            p.VAR_KEYWORD: "any keywords",
        }[p.kind]
        yield f"{name}() {fact}" + ("" if p.default is p.empty else f" = {p.default!r}")


def attributes(cls):
    """Those that the class declares, and those that its methods set."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def class_facts(name, cls):
    yield f"{name} class"
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1] if public(base))
    for owner in filter(ours, cls.__mro__):
        yield from (f"{name}.{each} attribute" for each in attributes(owner) if not each.startswith("_"))
        for key in vars(owner):
            member = getattr(cls, key, None)
            if not key.startswith("_") and not callable(member):
                yield f"{name}.{key} attribute"
            elif not key.startswith("_") or (key.endswith("__") and promised(cls, key, member)):
                yield from function_facts(f"{name}.{key}", member)


def promised(cls, key, member):
    """Whether a special method counts. Those that Python generates vary with its version."""
    if not inspect.isfunction(member) or key in ("__annotate__", "__del__", "__post_init__", "__repr__"):
        return False
    if key == "__init__":  # callers get the other classes from a store
        return cls is tierstore.Store or dataclasses.is_dataclass(cls) or issubclass(cls, Exception)
    code = member.__code__
    return code.co_name == key and Path(tierstore.__file__).parent in Path(code.co_filename).parents


def api_facts():
    for module, names in (
        (tierstore, [*tierstore.__all__, *tierstore._NEED_TORCH]),
        (tierstore.nn, tierstore.nn.__all__),
    ):
        for name in names:
            value = getattr(module, name)
            describe = class_facts if inspect.isclass(value) else function_facts
            yield from describe(f"{module.__name__}.{name}", value)


def test_public_api_is_as_pinned():
    facts = set(api_facts())
    if os.environ.get("UPDATE_PINS") == "1":
        PIN.write_text("\n".join(sorted(facts)) + "\n")
    pinned = set(PIN.read_text().splitlines())
    lost = "".join(f"\n- {line}" for line in sorted(pinned - facts))
    gained = "".join(f"\n+ {line}" for line in sorted(facts - pinned))
    assert not lost, (
        f"this breaks compatibility; restore the lines marked -, or see docs/contributing.md:{lost}{gained}"
    )
    assert not gained, f"the interface has grown; update the pin with internal/pins/update.sh:{gained}"
