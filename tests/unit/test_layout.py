"""The rules that keep the source auditable: imports run one way, and each kind of change has one home."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from tests.support.commands import ROOT
from tests.support.patch_list import documented_patches

PATHS = sorted((ROOT / "zero3_ckpt").rglob("*.py"))
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
# A folder or a module may import those of the layers before its own.
LAYERS = [
    ["_errors", "_log", "_patches"],
    ["_switches", "_compat"],
    ["_core"],
    ["_channel", "_model"],
    ["_access", "_checkpoints", "_uneven"],
    ["_optimizer"],
    ["_frameworks"],
    ["_engine"],
    ["patch", "_whole_weights"],
    ["diagnostics"],
    ["_auto", "__main__"],
]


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


def test_folders_import_in_one_direction():
    layer_of = {folder: number for number, layer in enumerate(LAYERS) for folder in layer}
    folders = {name: name.split(".")[1] for name in MODULES if "." in name}
    edges = {(folders[name], folders[other]) for name in folders for other in IMPORTS[name] if other in folders}
    assert {(one, other) for one, other in edges if one != other and layer_of[other] >= layer_of[one]} == set()


def test_the_core_has_no_thread_no_store_and_no_patch():
    core = [name for name in MODULES if name.startswith("zero3_ckpt._core")]
    forbidden = re.compile(r"Thread\(\w|Executor|asyncio|socket|Store\b|_store\(\)|zero3_ckpt._patches|process_groups")
    assert [name for name in core if forbidden.search(MODULES[name].read_text())] == []


def test_no_test_imports_another():
    importing = re.compile(r"^\s*(from|import) tests\.(integration|unit)\b", re.MULTILINE)
    assert [path for path in (ROOT / "tests").rglob("*.py") if importing.search(path.read_text())] == []


def foreign_assignments(tree):
    """Assignments to a name that is one of `ShardedParam`'s fields, unless it is plain that another class owns them."""
    (record,) = [node for node in TREES["zero3_ckpt._core.param"].body if getattr(node, "name", "") == "ShardedParam"]

    def stores(within):
        return [n for n in ast.walk(within) if isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load)]

    owners = ("self", "call", "bucket", "report")
    fields = {store.attr for store in stores(record) if ast.unparse(store.value) == "self"}
    found = [store for store in stores(tree) if store.attr in fields and ast.unparse(store.value) not in owners]
    return list(map(ast.unparse, found))


def test_sharded_param_alone_assigns_its_fields():
    outside = {
        name: ast.Module([n for n in tree.body if getattr(n, "name", "") != "ShardedParam"], [])
        for name, tree in TREES.items()
    }
    assert {name: found for name, tree in outside.items() if (found := foreign_assignments(tree))} == {}


@pytest.mark.parametrize("breach", ["weight.cached = None", "self._weights[0].version += 1", "w.name, x = pair"])
def test_an_assignment_to_such_a_field_would_be_noticed(breach):
    assert foreign_assignments(ast.parse(breach))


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


def patches():
    """The label of each patch, with the module that makes it."""
    for name, call in nodes(ast.Call):
        if ast.unparse(call.func) in ("patch", "patch_item") and name != "zero3_ckpt._patches":
            label = call.args[2]
            # A label that is computed stands for several attributes of one owner.
            yield name, label.value if isinstance(label, ast.Constant) else f"{label.values[0].value}*"


def test_every_patch_is_in_the_manual():
    assert {label for _, label in patches()} == documented_patches()


def test_each_method_is_wrapped_once():
    # These two also serve unpatched engines, and are in place only while the user asks for them.
    on_request = ("zero3_ckpt.diagnostics", "zero3_ckpt._access.whole_weights")
    labels = [
        label.replace("DeepSpeedEngine.", "engine.") for name, label in patches() if not name.startswith(on_request)
    ]
    repeated = {label for label, count in Counter(labels).items() if count > 1}
    # The first has one wrapper for engines with an optimizer, and one for those without. The second is no method.
    assert repeated == {"engine._backward_prologue_per_tensor", "ZeROOrderedDict.__class__"}


def test_every_class_says_what_it_is_for():
    assert [f"{name}.{node.name}" for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_every_note_that_is_referred_to_exists():
    text = "".join(path.read_text() for path in PATHS)
    titles = {part.partition("]")[0] for part in text.split("[Note: ")[1:]}
    assert titles and all(f"\n[Note: {title}]\n" in text for title in titles)
