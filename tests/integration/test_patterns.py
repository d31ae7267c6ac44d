"""Each call pattern on two ranks: plain PyTorch's gradients and weights, and one block gathered at a time."""

import pytest
import torch
from deepspeed.utils import set_z3_leaf_modules

from tests.support import loops, models
from tests.support.models import BLOCKS, MODES, Model, checkpointed, features
from tests.support.ranks import on_ranks, spread
from tests.support.training import train

every_mode = pytest.mark.parametrize("mode", MODES)
WIRINGS = [models.single, models.siamese, models.alternating, models.both_in_one_region, models.dead_branch]


@pytest.mark.core
@pytest.mark.parametrize(("wiring", "mode", "frozen"), spread(WIRINGS, [*MODES, "deepspeed"], [False, True]))
@on_ranks
def test_wirings(wiring, mode, frozen):
    model = Model(wiring, mode, frozen, depth=3)
    train(model).assert_flat(model.block_size)


@pytest.mark.parametrize(("kind", "mode"), spread(list(BLOCKS)[1:], MODES))
@on_ranks
def test_kinds_of_block(kind, mode):
    for frozen in (False, True):
        model = Model(mode=mode, frozen=frozen, block=BLOCKS[kind], depth=2)
        train(model).assert_flat(model.block_size)


@pytest.mark.core
@pytest.mark.parametrize(("loop", "mode"), spread(loops.FIRST_ORDER[1:], MODES))
@on_ranks
def test_loops(loop, mode):
    for frozen in (False, True):
        model = Model(features, mode, frozen, depth=2)
        train(model, loop, backwards=loops.BACKWARDS.get(loop, 1)).assert_flat(model.block_size)


@pytest.mark.core
@every_mode
@on_ranks
def test_loss_backward_without_the_engine(mode):
    model = Model(mode=mode)
    train(model, direct=True).assert_flat(model.block_size)


@pytest.mark.parametrize(("loop", "mode", "frozen"), spread(loops.SECOND_ORDER, ["off", "nonreentrant"], [False, True]))
@on_ranks
def test_gradient_penalties(loop, mode, frozen):
    outcome = train(Model(features, mode, frozen, depth=2), loop, micro_batches=2)
    outcome.assert_right()
    assert outcome.left == 0


@on_ranks
def test_a_derivative_taken_inside_forward_on_another_thread():
    def forces(model, a, b):
        found = []
        energy = model.tower(a.requires_grad_()).sum()
        loops.on_thread(lambda: found.extend(torch.autograd.grad(energy, a, create_graph=True)))
        return (found[0] @ model.stem.weight.t()).pow(2).mean() + model.tower(b).mean()

    train(Model(forces)).assert_right()


@pytest.mark.parametrize("inner", ["reentrant", "nonreentrant"])
@pytest.mark.parametrize("outer", ["reentrant", "nonreentrant"])
@on_ranks
def test_a_checkpoint_around_checkpoints_holds_one_inner_region(outer, inner):
    def nested(model, a, b):
        def both(x):
            for block in model.blocks:
                x = model.region(block, x)
            return x.tanh()

        return (checkpointed(outer, both, model.stem(a)) - checkpointed(outer, both, model.stem(b))).pow(2).mean()

    model = Model(nested, inner, frozen=True)
    train(model).assert_flat(model.block_size)


@on_ranks
def test_selective_checkpointing():
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    class Selective(Model):
        def region(self, function, *args):
            return checkpointed("nonreentrant", function, *args, context_fn=contexts)

    model = Selective()
    train(model).assert_flat(model.block_size)


@pytest.mark.core
@every_mode
@pytest.mark.parametrize("zero", [{}, {"offload_optimizer": {"device": "cpu"}}], ids=["plain", "offload"])
@on_ranks
def test_blocks_that_are_skipped_in_some_steps_and_micro_batches(zero, mode):
    def changing(model, a, b):
        x = model.stem(a)
        for index, block in enumerate(model.blocks):
            if (model.micro + index) % 4 == 0:
                x = model.region(block, model.region(block, x))
        return x.pow(2).mean()

    zero = {"stage3_prefetch_bucket_size": 500, **zero}
    train(Model(changing, mode), steps=4, micro_batches=2, zero=zero).assert_right()


@pytest.mark.parametrize("threshold", [0, 10**6], ids=["sharded", "persistent"])
@on_ranks
def test_a_weight_first_read_from_outside_in_a_late_step(threshold):
    def late(model, a, b):
        x = model.tower(a)
        return (x @ model.blocks[0].linear.weight if model.step >= 4 else x).pow(2).mean()

    zero = {"stage3_prefetch_bucket_size": 500, "stage3_max_reuse_distance": 10**9}
    train(Model(late), steps=7, zero={**zero, "stage3_param_persistence_threshold": threshold}).assert_right()


@pytest.mark.parametrize("mode", ["reentrant", "nonreentrant"])
@on_ranks
def test_a_weight_that_a_checkpointed_function_reads_itself(mode):
    def reading(model, a, b):
        def region(x):
            return model.blocks[1](model.blocks[1](x) @ model.blocks[0].table)

        return model.region(region, model.stem(a)).pow(2).mean()

    train(Model(reading, mode)).assert_right()


@every_mode
@on_ranks
def test_one_block_under_two_parents(mode):
    model = Model(mode=mode)
    model.blocks[2].linear = model.blocks[0].linear
    train(model).assert_flat(model.block_size)


class Experts(models.Block):
    """Each rank picks its own expert."""

    def add_parts(self, width):
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        return {"x": super().forward(self.experts[int(x.sum() > 0)](x))}

    def drive(self, x):
        return self(x=x)["x"]


@pytest.mark.core
@every_mode
@on_ranks
def test_leaf_modules_whose_ranks_take_different_branches(mode):
    model = Model(mode=mode, block=Experts, depth=3)
    set_z3_leaf_modules(model, [Experts])
    train(model, zero={"reduce_bucket_size": 300}).assert_flat(model.block_size)


@on_ranks
def test_a_leaf_module_whose_input_needs_no_gradient():
    model = Model(block=Experts)
    model.stem.requires_grad_(False)
    set_z3_leaf_modules(model, [Experts])
    train(model).assert_flat(model.block_size)


@on_ranks
def test_a_shared_weight_that_one_rank_leaves_unused_in_one_call():
    class Optional(models.Block):
        def forward(self, x, use_table):
            return self.linear(x @ self.table if use_table else x) + self.adapter(x)

    def uneven(model, a, b):
        x, y = model.stem(a), model.stem(b)
        for block in model.blocks:
            x = block(x, True)
        for block in model.blocks:
            y = block(y, model.rank == 0)
        return (x - y).pow(2).mean()

    train(Model(uneven, block=Optional), zero={"reduce_bucket_size": 300}).assert_right()


@on_ranks
def test_a_gradient_that_arrives_outside_every_call():
    class Remembering(models.Block):
        """Like autocast's cache of casts: the node to the weight is made by a call that backward never opens."""

        def forward(self, x, kept):
            if not kept:
                kept.append(lambda cast=self.table.double(): cast)  # noqa: B008
            return self.linear((x.double() @ kept[0]()).float()) + self.adapter(x)

    def reuse(model, a, b):
        x = model.stem(a)
        for block in model.blocks:
            block(x, kept := [])
            x = block(model.stem(b) + x, kept)
        return x.pow(2).mean()

    train(Model(reuse, block=Remembering)).assert_right()
