"""A model's class may give the names of nn.Module's methods another meaning."""

import copy
import pickle

import pytest
import torch
from torch import nn

import zero3_ckpt
from tests.support.jobs import PREFETCH, WIDTH, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks
from tests.support.training import device

pytestmark = pytest.mark.core
WALKS = ["parameters", "named_parameters", "modules", "named_modules", "children", "named_children", "buffers"]


class WithoutRecurse(nn.Sequential):
    def parameters(self):
        return self[0].parameters()


class WithSettings(nn.Sequential):
    """Stock calls none of these on a module inside the model."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.parameters = {"slope": 0.5}
        self.modules = ["attention"]
        self.buffers = 2


class WithUnlistedWeight(nn.Sequential):
    """Its frozen table is to stay out of every optimizer, so DeepSpeed does not shard it."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.table = nn.Parameter(torch.linspace(0, 1, WIDTH), requires_grad=False)

    def named_parameters(self, *args, **kwargs):
        return ((name, p) for name, p in super().named_parameters(*args, **kwargs) if not name.endswith("table"))

    def forward(self, x):
        return super().forward(x + self.table)


class WithUnregisteredWeight(nn.Sequential):
    """DeepSpeed shards and gathers whatever a module lists."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.tables = [nn.Parameter(torch.linspace(0, 1, WIDTH, device=device()))]

    def named_parameters(self, *args, **kwargs):
        yield from super().named_parameters(*args, **kwargs)
        yield "table", self.tables[0]

    def forward(self, x):
        return super().forward(x + self.tables[0])


MODELS = {
    "unregistered_weight": lambda: WithUnregisteredWeight(stack()),
    "without_recurse": lambda: nn.Sequential(WithoutRecurse(stack()), nn.Linear(WIDTH, WIDTH)),
    "with_settings": lambda: nn.Sequential(*(WithSettings(nn.Linear(WIDTH, WIDTH)) for _ in range(3))),
    "unlisted_weight": lambda: WithUnlistedWeight(stack()),
}


@pytest.mark.parametrize("is_under_init", [False, True], ids=["built_whole", "zero.Init"])
@pytest.mark.parametrize("name", MODELS)
@on_ranks
def test_such_a_model_trains_saves_and_is_copied(name, is_under_init, tmp_path):
    def program(job):
        with job.init() if is_under_init else torch.device("cpu"):
            model = MODELS[name]()
        engine = job.engine(model)
        if job.is_plain:
            job.train(engine)
        else:
            with zero3_ckpt.watch(engine):
                job.train(engine)
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
        return weights(model), copy.deepcopy(model)(job.batch(0)).detach()

    assert_like_plain(program, PREFETCH)


@pytest.mark.parametrize("name", WALKS)
@on_ranks(size=1)
def test_a_plain_model_with_such_an_attribute_is_copied_pickled_and_cast(name):
    model = stack()
    setattr(model[0][1], name, {"slope": 0.5})
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert getattr(copied[0][1], name) == {"slope": 0.5}
        assert torch.equal(copied[1][0].weight, model[1][0].weight)
    if "children" not in name:  # torch's own cast calls those.
        assert model.double()[1][0].weight.dtype == torch.float64
