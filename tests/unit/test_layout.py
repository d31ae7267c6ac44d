"""The rules that keep the source auditable: imports run one way, and each kind of change has one home."""

import ast
import graphlib

import pytest

from tests.support.commands import ROOT
from tests.support.patch_list import documented_patches

PATHS = sorted((ROOT / "zero3_ckpt").rglob("*.py"))
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
# What the training path may import, beside itself.
BELOW_THE_CORE = ("_core", "_compat", "_errors", "_log", "_switches", "_patching.patches")


def nodes(kind):
    """Every node of this kind in the source, with its module's name."""
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def imports(tree):
    """The package's modules that one imports, also inside a function or for type checking alone."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else node.module for name in names)
    return found & MODULES.keys()


IMPORTS = {name: imports(tree) for name, tree in TREES.items()}


def test_imports_have_no_cycle():
    # The package's own `__init__` gathers the public names, and others read the version from it.
    graphlib.TopologicalSorter({name: found - {"zero3_ckpt"} for name, found in IMPORTS.items()}).prepare()


def test_a_cycle_would_be_noticed():
    upward = imports(ast.parse("if TYPE_CHECKING:\n    from zero3_ckpt._core.state import ModelState"))
    graph = {name: found - {"zero3_ckpt"} for name, found in IMPORTS.items()}
    graph["zero3_ckpt._core.param"] |= upward
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_the_training_path_imports_nothing_above_it():
    allowed = tuple(f"zero3_ckpt.{name}" for name in BELOW_THE_CORE)
    below = {name: found for name, found in IMPORTS.items() if name.startswith(allowed)}
    assert [(name, other) for name, found in below.items() for other in found if not other.startswith(allowed)] == []


def test_the_patch_imports_no_diagnostics():
    importers = {name for name, found in IMPORTS.items() if any(".diagnostics" in other for other in found)}
    entry_points = {"zero3_ckpt", "zero3_ckpt.__main__", "zero3_ckpt._auto"}
    assert {name for name in importers if ".diagnostics" not in name} <= entry_points


def test_one_class_changes_a_parameters_state():
    stores = [(name, node) for name, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    writers = {
        name
        for name, node in stores
        if node.attr == "ds_status" or (node.attr == "data" and not ast.unparse(node.value).endswith(".grad"))
    }
    assert writers == {"zero3_ckpt._core.param"}


def test_no_model_is_walked_through_methods_that_its_class_may_override():
    walks = [f"{named}{what}" for named in ("", "named_") for what in ("parameters", "modules", "children", "buffers")]
    calls = [(name, call.func) for name, call in nodes(ast.Call) if isinstance(call.func, ast.Attribute)]
    assert [name for name, method in calls if method.attr in walks and ast.unparse(method.value) != "module_tree"] == []


def test_every_patch_is_in_the_manual():
    labels = set()
    for name, call in nodes(ast.Call):
        if ast.unparse(call.func) in ("patch", "patch_item", "patch_decorated") and name != "zero3_ckpt._patches":
            label = call.args[2]
            # A label that is computed stands for several attributes of one owner.
            labels.add(label.value if isinstance(label, ast.Constant) else f"{label.values[0].value}*")
    assert labels == documented_patches()


def test_every_class_says_what_it_is_for():
    assert [f"{name}.{node.name}" for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_every_note_that_is_referred_to_exists():
    text = "".join(path.read_text() for path in PATHS)
    titles = {part.partition("]")[0] for part in text.split("[Note: ")[1:]}
    assert titles and all(f"\n[Note: {title}]\n" in text for title in titles)
