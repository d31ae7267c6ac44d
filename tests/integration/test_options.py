"""ZeRO-3's options with a two-branch model: against plain PyTorch, or against stock where precision is lower."""

import copy
import json
import sys
import warnings
from unittest import mock

import deepspeed
import pytest
import torch

import zero3_ckpt
from tests.support import commands, models, ranks
from tests.support.jobs import assert_like_plain, on_nvme
from tests.support.models import MODES, Model
from tests.support.ranks import on_ranks
from tests.support.training import (
    TOLERANCE,
    Meter,
    batch,
    device,
    distance,
    engine_for,
    make_config,
    one_backward,
    sgd,
    stock,
    stock_defaults,
    take_steps,
    train,
    train_plainly,
    trainable,
    weights_of,
)

CONFIGS = sorted((commands.ROOT / "ds_configs").glob("*.json"))
TORCH_BACKEND = sys.modules["deepspeed.comm.torch"]
CPU = {"device": "cpu"}
DEFAULTS = stock_defaults()
EXACT = {
    "default_thresholds": {"zero": DEFAULTS},
    "default_thresholds_large_weights": {"zero": {**DEFAULTS, "stage3_param_persistence_threshold": 100}},
    "accumulation": {"micro_batches": 3},
    "clipping": {"gradient_clipping": 0.05},
    "overlap_comm": {"zero": {"overlap_comm": True, "stage3_prefetch_bucket_size": 600}},
    "no_overlap_comm": {"zero": {"overlap_comm": False}},
    "parameter_offload": {"zero": {"offload_param": CPU, "offload_optimizer": CPU}},
    "optimizer_offload": {"zero": {"offload_optimizer": CPU}, "micro_batches": 2, "gradient_clipping": 0.05},
    "granularity_threshold": {"zero": {"stage3_module_granularity_threshold": 200}},
}
# Reducing each branch apart rounds a low-precision sum in another order. bfloat16 has 8 bits, and float16 has 11.
BF16_TOLERANCE, FP16_TOLERANCE = 4 * 2**-8, 4 * 2**-11


@pytest.mark.parametrize(("option", "mode"), ranks.spread(EXACT, MODES))
@on_ranks
def test_options_match_plain_pytorch(option, mode):
    train(Model(models.alternating, mode, mode == "nonreentrant", depth=2), steps=4, **EXACT[option]).assert_right()


def train_at_precision(model, config, steps=3, poison=None):
    """Returns the weights before and after, and the number of skipped steps."""
    engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
    start = weights_of(model)
    for step in range(steps):
        loss = engine(*batch(step, dtype=model.stem.bias.dtype))
        engine.backward(loss * float("inf") if step == poison else loss)
        engine.step()
    weights = weights_of(model)
    engine.destroy()
    return start, weights, engine.skipped_steps


def assert_like_stock(config, tolerance, width=16, **options):
    """Stock runs the reference without checkpoints, where it is right."""
    with stock():
        start, expected, skipped = train_at_precision(Model(depth=2, width=width), config, **options)
    for mode in MODES:
        _, actual, actually_skipped = train_at_precision(Model(mode=mode, depth=2, width=width), config, **options)
        assert distance(expected, actual, start) <= tolerance, (mode, distance(expected, actual, start))
        assert actually_skipped == skipped
    return skipped


@pytest.mark.parametrize("path", [*CONFIGS[:2], *ranks.slow(*CONFIGS[2:])], ids=lambda path: path.stem)
@on_ranks
def test_the_ready_configs(path):
    config = {**json.loads(path.read_text()), "zero_allow_untested_optimizer": True}
    zero, width = config["zero_optimization"], 64
    # The limits are meant for billions of parameters. Scaled down alike, they release this model's blocks too.
    for key in ("reduce_bucket_size", *(key for key in zero if key.startswith(("stage3_max", "stage3_p")))):
        zero[key] = min(zero[key], zero[key] // 10_000 + 100)
    assert assert_like_stock(config, TOLERANCE if "cpu_ranks" in path.stem else BF16_TOLERANCE, width) == 0
    model = Model(depth=12, width=width)
    engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
    meter = Meter(model)
    for step in range(3):
        engine.backward(engine(*batch(step, dtype=model.stem.bias.dtype)))
        engine.step()
    engine.destroy()
    assert 0 < meter.peak <= 3 * model.block_size


@on_ranks
def test_bf16():
    assert_like_stock(make_config(bf16={"enabled": True}), BF16_TOLERANCE)


@pytest.mark.core
@on_ranks
def test_fp16_with_an_overflow_step():
    config = make_config(fp16={"enabled": True, "initial_scale_power": 8})
    assert assert_like_stock(config, FP16_TOLERANCE, steps=4, poison=1) == 1


@on_ranks
def test_autocast():
    def casting(model, a, b):
        with torch.autocast(a.device.type, torch.bfloat16):
            return models.siamese(model, a, b).float()

    def weights(mode):
        model = Model(casting, mode, depth=2, block=models.Normed)
        return train_at_precision(model, make_config())

    with stock():
        start, expected, _ = weights("off")
    for mode in MODES:
        assert distance(expected, weights(mode)[1], start) <= BF16_TOLERANCE, mode


@pytest.mark.skipif(not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), reason="no such option yet")
@on_ranks
def test_deepspeeds_own_autocast():
    autocast = {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": ["torch.nn.Linear"]}
    assert_like_stock(make_config(torch_autocast=autocast), BF16_TOLERANCE)
    model, dtypes = Model(depth=2), set()
    model.blocks[0].linear.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    train_at_precision(model, make_config(torch_autocast=autocast), steps=1)
    assert dtypes == {torch.bfloat16}


@pytest.mark.skipif(not hasattr(deepspeed.DeepSpeedEngine, "coalesce_grad_reduction"), reason="no such method yet")
@pytest.mark.parametrize("mode", MODES)
@on_ranks
def test_micro_batches_that_share_one_reduction(mode):
    model = Model(models.alternating, mode, depth=2).to(device())
    start = trainable(model)
    _, expected = train_plainly(copy.deepcopy(model), one_backward, steps=2, micro_batches=3, backwards=1, clip=None)
    with engine_for(model) as engine:
        for step in range(2):
            with engine.coalesce_grad_reduction():
                for micro in range(3 * step, 3 * step + 3):
                    engine.backward(engine(*batch(micro)) / 3)
            engine.step()
        assert distance(expected, weights_of(model), start) <= TOLERANCE


@pytest.mark.skipif(
    not hasattr(TORCH_BACKEND, "_needs_cpu_staging"), reason="releases before 0.20.3 do not stage for gloo"
)
@on_ranks
def test_reductions_survive_being_staged_on_the_cpu_for_gloo():
    to = torch.Tensor.to

    def copying(tensor, *args, **kwargs):
        """A move to the CPU is a copy on a GPU, and has to be made one here."""
        is_staging = sys._getframe(1).f_code.co_name == "_stage"
        return to(tensor, *args, **kwargs, copy=True) if is_staging else to(tensor, *args, **kwargs)

    def error(**options):
        staging = mock.patch.object(TORCH_BACKEND, "_needs_cpu_staging", lambda x, _=None: torch.is_tensor(x))
        with staging, mock.patch.object(torch.Tensor, "to", copying):
            return train(Model(models.single, depth=2), **options).error

    assert error() <= TOLERANCE
    assert error(zero={"reduce_scatter": False, "reduce_bucket_size": 1}, gradient_predivide_factor=2) <= TOLERANCE
    with stock():
        assert error() > 100 * TOLERANCE


@on_ranks
def test_zero_init():
    def weights(mode):
        config = make_config()
        with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
            model = Model(mode=mode)
        return train_at_precision(model, config)

    with stock():
        start, expected, _ = weights("off")
    assert distance(expected, weights("reentrant")[1], start) <= TOLERANCE


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks
def test_deepspeeds_non_reentrant_checkpoint(frozen):
    model = Model(models.alternating, "deepspeed_nonreentrant", frozen)
    train(model).assert_flat(model.block_size)


@pytest.mark.slow
@on_ranks(fresh=True)
def test_torch_compile():
    model = Model(mode="nonreentrant", depth=3)
    train(model, prepare=lambda engine: engine.compile(backend="aot_eager")).assert_flat(model.block_size)


@pytest.mark.core
@pytest.mark.parametrize("saved_by", ["patched", "stock"])
@on_ranks
def test_checkpoints_move_between_patched_and_stock(saved_by, tmp_path):
    def adam(model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def train_part(patched, resume):
        (zero3_ckpt.install if patched else zero3_ckpt.uninstall)()
        model = Model(frozen=True)
        with engine_for(model, {"stage3_param_persistence_threshold": 16}, adam) as engine:
            if resume:
                engine.load_checkpoint(tmp_path)
            else:
                take_steps(engine, 2)
                engine.save_checkpoint(tmp_path)
            take_steps(engine, 2, first=2)
            return weights_of(model)

    uninterrupted = train_part(saved_by == "patched", resume=False)
    resumed = train_part(saved_by != "patched", resume=True)
    assert distance(uninterrupted, resumed, trainable(Model(frozen=True).to(device()))) <= TOLERANCE


def train_on_this_many_ranks():
    for wiring, mode in [(models.siamese, "nonreentrant"), (models.alternating, "reentrant")]:
        model = Model(wiring, mode, depth=2, width=5)  # leaves some ranks with nothing but padding
        train(model, zero={"reduce_bucket_size": 60}, micro_batches=2).assert_flat(model.block_size)
    return torch.distributed.get_world_size()


@pytest.mark.parametrize("size", [1, 3, *ranks.slow(2, 4)])
def test_rank_counts(size):
    assert ranks.run(train_on_this_many_ranks, size=size, fresh=size > 2) == [size] * size


@pytest.mark.slow
@on_ranks(fresh=True, timeout=1500)  # compiles DeepSpeed's ops, and needs libaio
def test_nvme_offload(tmp_path):
    config = make_config(on_nvme(tmp_path), aio={"block_size": 2**16})

    def weights(mode):
        model = Model(mode=mode, depth=2, width=1024)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-4)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        assert model.blocks[0].table.ds_tensor.final_location == "nvme"
        take_steps(engine, 3)
        found = {}
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                found[name] = parameter.detach().clone()
        engine.destroy()
        return found

    with stock():
        expected = weights("off")
    start = trainable(Model(depth=2, width=1024).to(device()))
    for mode in MODES:
        assert distance(expected, weights(mode), start) <= TOLERANCE, mode


@pytest.mark.slow
@pytest.mark.parametrize("how", ["GatheredParameters", "whole_weights"])
@on_ranks(fresh=True, timeout=1500)
def test_an_edit_lasts_with_nvme_offload(how, tmp_path):
    def program(job):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(2)))
        engine = job.engine(model, lambda model: torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-3))
        for _ in range(2):
            job.train(engine, 1, lambda step: engine(job.batch(step, 3, 1024)).pow(2).mean())
            access = zero3_ckpt.whole_weights() if how == "whole_weights" else None
            with access or job.gathered(model.parameters(), modifier_rank=0), torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(0.5)
        job.train(engine, 1, lambda step: engine(job.batch(step, 3, 1024)).pow(2).mean())
        with zero3_ckpt.whole_weights():
            return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    assert_like_plain(program, on_nvme(tmp_path), aio={"block_size": 2**16})


@pytest.mark.slow
@on_ranks(fresh=True, timeout=1500)
def test_training_goes_on_after_a_save_of_more_weights_than_nvme_has_buffers(tmp_path):
    def program(job):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
        engine = job.engine(model, lambda model: torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-3))
        for _ in range(2):
            job.train(engine, 1, lambda step: engine(job.batch(step, 3, 1024)).pow(2).mean())
            if not job.is_plain:
                engine.save_16bit_model(tmp_path / "saved")
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    zero = on_nvme(tmp_path) | {"stage3_gather_16bit_weights_on_model_save": True}
    assert_like_plain(program, zero, aio={"block_size": 2**16})


UNSAFE = {
    "DeepCompile": {"compile": {"deepcompile": True}},
    "ZenFlow": {"zero": {"offload_optimizer": CPU, "zenflow": {"topk_ratio": 0.5, "update_interval": 2}}},
    "the hybrid engine": {"hybrid_engine": {"enabled": True}},
}


def options_of_this_release():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    has_zenflow = "zenflow" in DeepSpeedZeroConfig.model_fields and hasattr(
        DeepSpeedZeroOptimizer_Stage3, "create_zenflow_hooks"
    )
    present = [hasattr(deepspeed.DeepSpeedEngine, "is_deepcompile_enabled"), has_zenflow, True]
    return [name for name, is_present in zip(UNSAFE, present, strict=True) if is_present]


@pytest.mark.parametrize("option", [*options_of_this_release()[:1], *ranks.slow(*options_of_this_release()[1:])])
@on_ranks(fresh=True)
def test_an_unsafe_option_leaves_the_engine_stock(option):
    model = torch.nn.LayerNorm(4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Never destroyed: with DeepCompile, older releases build a CUDA op for that.
        engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=make_config(**UNSAFE[option]))[0]
        with zero3_ckpt.watch(engine) as report:
            assert not report.patched
    (ours,) = [warning for warning in caught if warning.category is zero3_ckpt.Zero3CkptWarning]
    assert option in str(ours.message)
