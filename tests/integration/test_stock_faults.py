"""The same measurements on stock, so that the other tests are known to be able to fail."""

import pytest

from tests.support import models
from tests.support.models import Model
from tests.support.ranks import on_ranks
from tests.support.training import stock, train

pytestmark = pytest.mark.core


@on_ranks
def test_stock_keeps_blocks_that_take_their_input_by_keyword():
    model = Model(models.single, block=models.Keyword, depth=8)
    with stock():
        assert train(model).peak > 3 * model.block_size


@on_ranks
def test_stock_crashes_on_two_gradients_in_one_bucket():
    with stock(), pytest.raises(AssertionError) as caught:
        train(Model(models.alternating, "reentrant"), zero={"reduce_bucket_size": 100_000})
    assert "ipg_grads" in caught.traceback[-1].name
