"""Installing, uninstalling, and what is refused."""

import importlib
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
from tests.support.models import Keyword, Model
from tests.support.ranks import on_ranks
from tests.support.training import Meter, engine_for, stock, take_steps, train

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
        "import zero3_ckpt.patch\n"
        "assert zero3_ckpt.is_installed() and 'zero3_ckpt.diagnostics' not in sys.modules"
    )
    assert code == 0, output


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
def test_rank_zero_logs_one_line():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("zero3_ckpt").addHandler(handler)
    with engine_for(Model()) as engine:
        take_steps(engine)
    logging.getLogger("zero3_ckpt").removeHandler(handler)
    assert ["patched" in line for line in lines] == ([True] if engine.global_rank == 0 else [])


BREAKAGES = {
    "0.15.4": lambda: mock.patch.object(deepspeed, "__version__", "0.15.4"),
    "torch 2.1.0": lambda: mock.patch.object(torch, "__version__", "2.1.0"),
    "_invalidate_trace": lambda: mock.patch.object(PartitionedParameterCoordinator, "_invalidate_trace", None),
    "_register_deepspeed_module": lambda: mock.patch.object(
        DeepSpeedZeRoOffload, "_register_deepspeed_module", lambda self, module, more: None
    ),
    "_current_autograd_node": lambda: mock.patch.object(torch._C, "_current_autograd_node", None),
}


@pytest.mark.parametrize("cause", BREAKAGES)
@on_ranks
def test_an_unsupported_installation_is_refused_untouched(cause):
    zero3_ckpt.uninstall()
    constructor = deepspeed.DeepSpeedEngine.__init__
    with BREAKAGES[cause](), pytest.raises(zero3_ckpt.Zero3CkptError) as caught:
        zero3_ckpt.install()
    assert all(text in str(caught.value) for text in (cause, "0.16.4 to 0.20.3", "ZERO3_CKPT=0"))
    assert deepspeed.DeepSpeedEngine.__init__ is constructor and not zero3_ckpt.is_installed()


@on_ranks
def test_a_newer_release_warns_once_and_runs():
    with mock.patch.object(deepspeed, "__version__", "0.99.0+abc"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            zero3_ckpt.uninstall()
            zero3_ckpt.install()
    assert len([warning for warning in caught if "0.99.0" in str(warning.message)]) == 1
    train(Model(mode="reentrant")).assert_right()


@pytest.mark.parametrize("ours_first", [False, True])
@on_ranks
def test_another_librarys_patches_keep_running(ours_first):
    called = set()
    names = [f"{when}_sub_module_{phase}_function" for when in ("pre", "post") for phase in ("forward", "backward")]
    targets = [(DeepSpeedZeRoOffload, name) for name in [*names, "_register_deepspeed_module"]]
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
