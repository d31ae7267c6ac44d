"""The self-check's verdict on a reduction over many ranks, whose ring is simulated."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.faults import ring_average
from zero3_ckpt._core.self_check.projection import Projector
from zero3_ckpt._core.self_check.rounding import Reduction, Verdict

WEIGHT = SimpleNamespace(size=1024)


def gradients_of(ranks, dtype, agreement, scale):
    generator = torch.Generator().manual_seed(ranks)
    shared = torch.randn(WEIGHT.size, generator=generator)
    own = torch.randn(ranks, WEIGHT.size, generator=generator)
    return (scale * (agreement * shared + (1 - agreement) * own)).to(dtype)


def verdict_on(gradients, average, communication_dtype):
    projector = Projector([WEIGHT], scratch_size=2**20)
    sent = sum(projector.sketch(WEIGHT, gradient.to(projector.device), 0) for gradient in gradients)
    after = projector.sketch(WEIGHT, average.to(projector.device), 0)
    sketches = [sketch.tolist() for sketch in (sent, torch.zeros_like(sent), after)]
    return Reduction(*sketches, 1, len(gradients), WEIGHT.size, communication_dtype, [gradients.dtype]).verdict()


@pytest.mark.parametrize("ranks", [2, 16, 128, 512, 2048])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 3e-6)], ids=str)
def test_a_right_ring_never_stops_a_job(dtype, scale, ranks):
    for agreement in (0, 0.5, 0.9, 1):
        gradients = gradients_of(ranks, dtype, agreement, scale)
        assert verdict_on(gradients, ring_average(gradients), dtype) is not Verdict.WRONG, agreement


@pytest.mark.parametrize(("dtype", "scale", "ranks"), [(torch.bfloat16, 1, 1024), (torch.float16, 1e-5, 512)], ids=str)
def test_a_large_loss_is_noticed_and_float32_is_its_remedy(dtype, scale, ranks):
    gradients = gradients_of(ranks, dtype, 1, scale)
    assert verdict_on(gradients, ring_average(gradients), dtype) is Verdict.IMPRECISE
    assert verdict_on(gradients, ring_average(gradients.float()).to(dtype), torch.float32) is Verdict.RIGHT


@pytest.mark.parametrize(
    ("ranks", "communication_dtype"), [(2, torch.bfloat16), (64, torch.bfloat16), (1024, torch.float32)]
)
@pytest.mark.parametrize("factor", [0, 2])
def test_a_lost_or_repeated_reduction_is_still_a_fault(factor, ranks, communication_dtype):
    for agreement in (0, 1):
        gradients = gradients_of(ranks, communication_dtype, agreement, 1)
        assert verdict_on(gradients, factor * ring_average(gradients), communication_dtype) is Verdict.WRONG
