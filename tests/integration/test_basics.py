"""The quickest proof that weights come out right. launch/gpu-check.sh starts with this on each backend."""

import pytest

from tests.support import models, ranks
from tests.support.models import MODES, Model
from tests.support.training import train

pytestmark = pytest.mark.core
OVERLAP = {"overlap_comm": True, "stage3_prefetch_bucket_size": 600, "stage3_param_persistence_threshold": 16}


def train_right(mode):
    # With the small bucket each gradient is reduced where it lies, and with the large one several in a copy.
    train(Model(models.siamese, mode, depth=2), zero={"reduce_bucket_size": 1}).assert_right()
    train(Model(models.alternating, mode, frozen=True, depth=2), zero=OVERLAP).assert_right()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 2], ids=["one_rank", "two_ranks"])
def test_weights_match_plain_pytorch(size, mode):
    ranks.run(train_right, mode, size=size)
