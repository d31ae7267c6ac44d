"""Installing, uninstalling, and what is refused."""

import importlib
import inspect
import logging
import os
import sys
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

import zero3_ckpt
from tests.support import commands
from tests.support.faults import checked_steps
from tests.support.models import Keyword, Model
from tests.support.patch_list import documented_patches
from tests.support.ranks import on_ranks
from tests.support.training import Meter, engine_for, stock, take_steps, train
from zero3_ckpt import _patches
from zero3_ckpt._compat import checkpoints

pytestmark = pytest.mark.core


def peak_in_blocks(engine):
    meter = Meter(engine.module)
    take_steps(engine)
    return meter.peak / engine.module.block_size


def leaky_on_stock():
    return Model(block=Keyword, depth=8)


def import_patch():
    sys.modules.pop("zero3_ckpt.patch", None)
    importlib.import_module("zero3_ckpt.patch")


def test_the_package_alone_imports_nothing_and_the_patch_no_diagnostics():
    code, output = commands.python(
        "import sys, zero3_ckpt\n"
        "assert not zero3_ckpt.is_installed() and 'torch' not in sys.modules and zero3_ckpt.__version__\n"
        "import deepspeed, torch\n"
        "random_state = torch.get_rng_state()\n"
        "with torch.inference_mode():\n"
        "    import zero3_ckpt.patch\n"
        "assert random_state.equal(torch.get_rng_state()) and not torch.cuda.is_initialized()\n"
        "assert zero3_ckpt.is_installed() and 'zero3_ckpt.diagnostics' not in sys.modules"
    )
    assert code == 0, output


def test_a_deepspeed_that_cannot_be_imported_is_named(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise AttributeError('no script')")
    code, output = commands.command(sys.executable, "-c", "import zero3_ckpt.patch", PYTHONPATH=f"{tmp_path}:.")
    assert code == 1 and "Zero3CkptError: DeepSpeed cannot be imported on torch" in output, output
    assert "(AttributeError: no script). Install a newer one" in output, output


@on_ranks
def test_the_switch():
    with stock():
        with mock.patch.dict(os.environ, ZERO3_CKPT="0"):
            import_patch()
        assert not zero3_ckpt.is_installed()
        with mock.patch.dict(os.environ, ZERO3_CKPT="maybe"), pytest.raises(zero3_ckpt.Zero3CkptError, match="1 or 0"):
            import_patch()
        import_patch()
        assert zero3_ckpt.is_installed()


@on_ranks
def test_uninstall_restores_stock_and_leaves_live_engines_working():
    zero3_ckpt.uninstall()
    constructor = deepspeed.DeepSpeedEngine.__init__
    zero3_ckpt.install()
    zero3_ckpt.install()
    with engine_for(leaky_on_stock()) as live:
        zero3_ckpt.uninstall()
        assert deepspeed.DeepSpeedEngine.__init__ is constructor and not zero3_ckpt.is_installed()
        assert peak_in_blocks(live) <= 1
        with engine_for(leaky_on_stock()) as new:
            assert peak_in_blocks(new) > 3


@on_ranks
def test_an_earlier_engine_stays_stock_with_a_warning():
    zero3_ckpt.uninstall()
    with engine_for(leaky_on_stock()) as early:
        with pytest.warns(zero3_ckpt.LateImportWarning, match="Move `import zero3_ckpt.patch` up"):
            zero3_ckpt.install()
        assert peak_in_blocks(early) > 3


@on_ranks
def test_rank_zero_logs_the_patch_its_blocks_and_its_self_check():
    model = Model()
    zero = {"stage3_prefetch_bucket_size": 1}
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("zero3_ckpt").addHandler(handler)
    with checked_steps(None), engine_for(model, zero) as engine:
        take_steps(engine)
    logging.getLogger("zero3_ckpt").removeHandler(handler)
    patched = f"is patched (Model). SGD steps flat shards (placement 'flat'). Its blocks: {len(model.blocks)} Block"
    expected = [patched, "self-check of Model passed"] * (engine.global_rank == 0)
    assert all(part in line for part, line in zip(expected, lines, strict=True))


BREAKAGES = {
    "DeepSpeed 0.15.4: this release is too old": lambda: mock.patch.object(deepspeed, "__version__", "0.15.4"),
    "torch 2.1.0: this release is too old": lambda: mock.patch.object(torch, "__version__", "2.1.0"),
    "DeepSpeed .*reset_step": lambda: mock.patch.object(PartitionedParameterCoordinator, "reset_step", None),
    "DeepSpeed .*_register_deepspeed_module": lambda: mock.patch.object(
        DeepSpeedZeRoOffload, "_register_deepspeed_module", lambda self, module, more: None
    ),
    "torch .*_current_autograd_node": lambda: mock.patch.object(torch._C, "_current_autograd_node", None),
    "torch .*recomputation": lambda: mock.patch.object(checkpoints, "learn", lambda: None),
}


@pytest.mark.parametrize("cause", BREAKAGES)
@on_ranks
def test_an_unsupported_installation_is_refused_untouched(cause):
    zero3_ckpt.uninstall()
    constructor = deepspeed.DeepSpeedEngine.__init__
    with BREAKAGES[cause](), pytest.raises(zero3_ckpt.Zero3CkptError, match=f"cannot work with {cause}") as caught:
        zero3_ckpt.install()
    at_fault, other = ("torch", "deepspeed") if cause.startswith("torch") else ("deepspeed", "torch")
    message = str(caught.value)
    assert f"pip install '{at_fault}==" in message and f"'{other}==" not in message and "ZERO3_CKPT=0" in message
    assert deepspeed.DeepSpeedEngine.__init__ is constructor and not zero3_ckpt.is_installed()


@pytest.mark.parametrize("name", ["deepspeed", "torch"])
@on_ranks
def test_a_newer_release_warns_once_and_runs(name):
    newer = mock.patch.object(sys.modules[name], "__version__", "2.99.0+abc")
    with newer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            zero3_ckpt.uninstall()
            zero3_ckpt.install()
    assert len([warning for warning in caught if f"{name} 2.99.0" in str(warning.message).lower()]) == 1
    train(Model(mode="reentrant")).assert_right()


@on_ranks
def test_every_wrapped_method_is_in_the_list_and_is_restored():
    def wrapped_methods(engine):
        optimizer, offload = engine.optimizer, engine.optimizer.parameter_offload
        owners = {
            "engine": engine, "model": engine.module, "optimizer": optimizer, "client_optimizer": optimizer.optimizer,
            "offload": offload, "coordinator": offload.get_param_coordinator(), "parameter": next(engine.parameters()),
        }  # fmt: skip
        return wrapped_in(owners)

    def wrapped_in(owners):
        return {
            f"{owner}.{name}"
            for owner, target in owners.items()
            for name, value in vars(target).items()
            if inspect.isfunction(value) and "_zero3_ckpt_wrapper" in vars(value)
        }

    with engine_for(Model()) as engine, engine_for(Model(), optimizer=lambda _: None) as frozen:
        found = wrapped_methods(engine) | wrapped_in({"engine": frozen})
    assert {"engine.backward", "optimizer.step", "parameter.partition"} <= found <= documented_patches()
    assert wrapped_methods(engine) == wrapped_in({"engine": frozen}) == set()


@pytest.mark.parametrize("ours_first", [False, True])
@on_ranks
def test_another_librarys_patches_keep_running(ours_first):
    called = set()
    targets = [(DeepSpeedZeRoOffload, "_register_deepspeed_module"), (DeepSpeedZeRoOffload, "destroy")]
    targets += [(deepspeed.DeepSpeedEngine, name) for name in ("__init__", "forward", "backward")]

    def spy(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: called.add(name) or original(*a, **k))

    if not ours_first:
        zero3_ckpt.uninstall()
    for owner, name in targets:
        spy(owner, name).start()
    try:
        zero3_ckpt.install()
        model = Model(mode="reentrant")
        train(model).assert_flat(model.block_size)
        assert called == {name for _, name in targets}
        zero3_ckpt.uninstall()
        called.clear()
        with engine_for(leaky_on_stock()) as engine:
            assert peak_in_blocks(engine) > 3 and "__init__" in called
    finally:
        mock.patch.stopall()


@on_ranks
def test_data_parallel_is_refused():
    refusal = pytest.raises(zero3_ckpt.Zero3CkptError, match="Remove the nn.DataParallel")
    with engine_for(Model()) as engine:
        for inner in (engine, engine.module):
            with refusal:
                torch.nn.DataParallel(inner)
    with refusal, engine_for(torch.nn.DataParallel(Model())):
        pass


@on_ranks
def test_an_unexpected_error_while_attaching_names_the_release_and_leaves_the_engine_stock():
    model = leaky_on_stock()
    engines, patch_item = [], _patches.patch_item

    def failing(undo, target, label, replacement):
        engines.extend([target] * (label == "engine.forward"))
        if label == "client_optimizer.zero_grad":
            raise TypeError("takes one argument")
        patch_item(undo, target, label, replacement)

    refusal = pytest.raises(zero3_ckpt.Zero3CkptError, match=f"DeepSpeed {deepspeed.__version__}.*takes one argument")
    with mock.patch.object(_patches, "patch_item", failing), refusal, engine_for(model):
        pass
    (engine,) = engines
    assert peak_in_blocks(engine) > 3
    assert not {"forward", "backward", "step", "zero_grad"} & (vars(engine).keys() | vars(engine.optimizer).keys())
    engine.destroy()
