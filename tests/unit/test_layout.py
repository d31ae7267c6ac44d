"""Imports run one way."""

import ast

from tests.support.commands import ROOT

# A module may import from its own layer and from those before it.
LAYERS = [
    {"_errors", "_weights", "_wrapping", "_switches", "_torch", "_checkpoints", "_log"},
    {"_comm", "_threads", "_readers", "_preflight"},
    {"_schedule"},
    {"_deepspeed"},
    {"_step", "_self_check"},
    {"_lifetime"},
    {"_hooks", "_tables", "_units"},
    {"_runtime"},
    {"_uneven", "_access"},
    {"_engine"},
    {"_attach"},
    {"_install", "_whole_weights"},
    {"patch", "_auto", "diagnostics", "__init__", "__main__"},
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


def test_every_note_that_is_referred_to_exists():
    text = "".join((ROOT / path).read_text() for path in SOURCES)
    titles = {part.partition("]")[0] for part in text.split("[Note: ")[1:]}
    assert titles and all(f"\n[Note: {title}]\n" in text for title in titles)
