"""Real bytes from the allocator, each at two depths."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import models, ranks
from tests.support.models import Block, Model, checkpointed
from tests.support.ranks import on_ranks
from tests.support.training import batch, engine_for, peak_bytes, stock, take_steps, torch_linear, train
from zero3_ckpt._compat.torch_internals import CAN_INSPECT_SAVED_TENSORS

needs_inspection = pytest.mark.skipif(not CAN_INSPECT_SAVED_TENSORS, reason="needs torch 2.8")
WIDTH, SHALLOW, DEEP = 256, 2, 8
ZERO = {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 10 * WIDTH}  # As transformers sets it.


def growth_per_block(**options):
    """How much the peak of a forward and backward grows with each block, in blocks."""
    shallow, deep = (backward_peak(Model(depth=depth, width=WIDTH, **options)) for depth in (SHALLOW, DEEP))
    assert shallow > 0.4
    return (deep - shallow) / (DEEP - SHALLOW)


def backward_peak(model, steps_before=0):
    with engine_for(model, ZERO) as engine, torch_linear():
        take_steps(engine, steps_before)
        return peak_bytes(lambda: engine.backward(engine(*batch(0)))) / (4 * model.block_size)


class Products(Block):
    def forward(self, x):
        return x + 0.1 * torch.tanh(x @ self.table) @ self.linear.weight


@pytest.mark.parametrize("mode", ["off", "nonreentrant"])
@on_ranks(size=ranks.SIMULATED)
def test_shared_gradients_do_not_wait(mode):
    assert growth_per_block(mode=mode, block=Products) < 0.1
    with mock.patch.dict(os.environ, ZERO3_CKPT_EAGER_REDUCE="0"):
        assert growth_per_block(mode=mode, block=Products) > 0.8


class Casting(Block):
    def forward(self, x):
        return super().forward(x + (x.double() @ self.table.double() @ self.table.t().double()).float())


class Autocasting(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


class Attending(Block):
    def add_parts(self, width):
        self.attention = nn.MultiheadAttention(width, 2)

    def forward(self, x):
        return super().forward(x + self.attention(x, x.sin(), x.cos())[0])


@needs_inspection
@pytest.mark.core
@pytest.mark.parametrize("frozen", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("block", [Block, Casting, Autocasting, Attending])
@on_ranks(size=ranks.SIMULATED)
def test_saved_views_and_casts_are_freed(block, frozen):
    """With torch's own F.linear, as before DeepSpeed 0.19.4, a plain block saves a view too."""
    options = {"wiring": models.single, "block": block, "frozen": frozen}
    assert growth_per_block(**options) < 0.1
    with stock():
        assert growth_per_block(**options) > 0.2


def rebuild(block, offloading):
    for frozen in (False, True):
        with torch_linear(), torch.autograd.graph.save_on_cpu() if offloading else contextlib.nullcontext():
            train(Model(block=block, frozen=frozen, depth=2), steps=2).assert_right()


@pytest.mark.core
@pytest.mark.parametrize("block", [Casting, Attending])
@pytest.mark.parametrize(("size", "offloading"), [(1, False), (2, False), (2, True)])
def test_rebuilt_weights_give_the_right_gradient(block, size, offloading):
    ranks.run(rebuild, block, offloading, size=size)


@on_ranks
def test_a_frozen_tensor_that_only_looks_like_a_cast_is_left_alone():
    class Scaling(Block):
        def forward(self, x):
            return super().forward((x.double() @ (0.5 * self.table.double())).float())

    train(Model(block=Scaling, frozen=True, depth=2)).assert_right()


@pytest.mark.parametrize("wiring", [models.single, models.siamese])
@on_ranks(size=ranks.SIMULATED)
def test_one_checkpoint_around_a_tower_takes_no_more_than_on_stock(wiring):
    class OneRegion(Model):
        def tower(self, data):
            return checkpointed("nonreentrant", super().tower, data)

    # The first step also allocates the persistent parameters, which the two engines do at different moments.
    with stock():
        on_stock = backward_peak(OneRegion(wiring, depth=DEEP, width=WIDTH), steps_before=1)
    patched = backward_peak(OneRegion(wiring, depth=DEEP, width=WIDTH), steps_before=1)
    assert patched <= on_stock, (patched, on_stock)
