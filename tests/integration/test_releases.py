"""A few steps of everything that touches a release's own code. `nox -s releases` runs this on each release."""

import pytest

from tests.support import models
from tests.support.jobs import OFFLOAD, ROOMY, assert_like_plain, assert_like_stock, stack, weights
from tests.support.models import MODES, Model
from tests.support.ranks import on_ranks
from tests.support.training import train


@pytest.mark.parametrize("mode", MODES)
@on_ranks
def test_two_branches(mode):
    model = Model(models.alternating, mode, frozen=mode == "nonreentrant")
    train(model, micro_batches=2).assert_flat(model.block_size)
    train(Model(mode=mode), zero={**ROOMY, "reduce_scatter": False}, direct=mode == "off").assert_right()


@on_ranks
def test_offload_and_a_checkpoint(tmp_path):
    def program(job):
        with job.init():
            model = stack()
        engine = job.engine(model, micro_batches=2)
        job.train(engine, 2)
        if not job.is_plain:
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
        job.train(engine, 2)
        return weights(engine)

    assert_like_plain(program, OFFLOAD)


@on_ranks
def test_bf16_with_clipping():
    def program(job):
        engine = job.engine(stack(), gradient_clipping=0.05)
        job.train(engine)
        return weights(engine)

    assert_like_stock(program, ROOMY, 2**-8, bf16={"enabled": True})
