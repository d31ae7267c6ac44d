"""Imports run one way, and the core knows nothing of DeepSpeed."""

import ast

import pytest

from tests.support.commands import ROOT

# A module may import from its own layer and from those before it.
LAYERS = [
    {"_errors", "_weights", "_wrapping", "_switches", "_torch", "_checkpoints"},
    {"_lifetime", "_schedule", "_threads", "_preflight"},
    {"_deepspeed"},
    {"_gradients", "_uneven"},
    {"_backward"},
    {"_engine"},
    {"_attach"},
    {"_install"},
    {"patch", "diagnostics", "__init__", "__main__"},
]
SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "zero3_ckpt").rglob("*.py"))


def layer_of(name):
    (layer,) = [index for index, names in enumerate(LAYERS) if name in names]
    return layer


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    upward = [
        (str(path), ".".join(name))
        for path in SOURCES
        for name in imports(path)
        if name[0] == "zero3_ckpt" and name[1:] and layer_of(name[1]) > layer_of(path.parts[1].removesuffix(".py"))
    ]
    assert upward == []


@pytest.mark.parametrize(("folder", "sibling"), [("_lifetime", "_schedule"), ("_schedule", "_lifetime")])
def test_the_core_imports_neither_deepspeed_nor_its_sibling(folder, sibling):
    names = [name for path in SOURCES if folder in path.parts for name in imports(path)]
    assert names and not [name for name in names if name[0] == "deepspeed" or sibling in name]


def test_every_note_that_is_referred_to_exists():
    text = "".join((ROOT / path).read_text() for path in SOURCES)
    titles = {part.partition("]")[0] for part in text.split("[Note: ")[1:]}
    assert titles and all(f"\n[Note: {title}]\n" in text for title in titles)
