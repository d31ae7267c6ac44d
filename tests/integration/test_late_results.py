"""Modules that compute a penalty from their weights after their output, and leave it where no search finds it."""

import pytest
from torch import nn

from tests.support.jobs import SETTINGS, WIDTH, assert_like_plain, weights
from tests.support.ranks import on_ranks, spread

pytestmark = pytest.mark.core
PENALTIES = []


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        output = x + self.linear(x).tanh()
        PENALTIES.append(self.linear.weight.pow(2).mean())
        return output


class WithStatistics(Router):
    """Its last node makes an output that the loss does not use."""

    def forward(self, x):
        output = super().forward(x)
        return output, output.mean()


class TakesTheFirst(nn.Module):
    def forward(self, pair):
        return pair[0]


BLOCKS = {
    "block": Router,
    "last_part": lambda: nn.Sequential(nn.LayerNorm(WIDTH), Router()),
    "unused_output": lambda: nn.Sequential(WithStatistics(), TakesTheFirst()),
}


@pytest.mark.parametrize(("block", "setting"), spread(BLOCKS, SETTINGS))
@on_ranks
def test_a_penalty_in_a_global_list(block, setting):
    def program(job):
        engine = job.engine(nn.Sequential(*(BLOCKS[block]() for _ in range(3))))
        job.train(engine, loss=lambda step: engine(job.batch(step)).pow(2).mean() + take_penalties())
        return weights(engine)

    assert_like_plain(program, SETTINGS[setting])


@on_ranks
def test_a_part_whose_output_reaches_the_loss_while_its_blocks_does_not():
    def program(job):
        model, features = nn.Sequential(*(nn.Sequential(Router(), nn.Tanh()) for _ in range(3))), []
        engine = job.engine(model)
        model[-1][0].register_forward_hook(lambda module, inputs, output: features.append(output))

        def loss(step):
            engine(job.batch(step))
            return features.pop().pow(2).mean() + take_penalties()

        job.train(engine, loss=loss)
        return weights(engine)

    assert_like_plain(program, SETTINGS["prefetch"])


def take_penalties():
    return sum(PENALTIES.pop() for _ in range(len(PENALTIES)))
