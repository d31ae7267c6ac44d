"""Ranks that call different modules, with ZERO3_CKPT_UNEVEN_RANKS=1."""

import functools
import time
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import loops, ranks
from tests.support.collectives import train_alike
from tests.support.jobs import assert_like_plain, stack, weights
from tests.support.models import MODES, Model
from tests.support.ranks import on_ranks
from tests.support.training import (
    batch,
    device,
    distance,
    engine_for,
    own_rank,
    stock,
    take_steps,
    train,
    trainable,
    uneven_ranks,
)
from zero3_ckpt._uneven import connect
from zero3_ckpt._uneven.host_group import HostGroup

PREFETCH = {"stage3_prefetch_bucket_size": 600, "stage3_max_reuse_distance": 10**9}
CPU = {"device": "cpu"}


def own_path(model, a, b):
    """Each rank has its own blocks, order and count. No rank calls the last block, and rank 1 stops backward early."""
    x = model.stem(a)
    for turn in range(1 + (model.step + own_rank()) % 3):
        x = model.region(model.blocks[(turn * (1 + own_rank()) + model.step) % (len(model.blocks) - 1)], x)
        if own_rank() == 1 and turn == 0 and model.step == 1:
            x = x.detach().requires_grad_()
    return x.float().pow(2).mean()


@pytest.mark.core
@pytest.mark.parametrize("mode", [*MODES, "deepspeed"])
@on_ranks
@uneven_ranks()
def test_each_rank_takes_its_own_path_in_flat_memory(mode):
    for frozen in (False, True):
        model = Model(own_path, mode, frozen)
        train_alike(model).assert_flat(2 * model.block_size)  # One is this rank's, and one passes through.


OPTIONS = {
    "prefetch": {"zero": {**PREFETCH, "stage3_param_persistence_threshold": 16}},
    "persistent": {"zero": {"stage3_param_persistence_threshold": 10**6}},
    "accumulation_and_clipping": {"micro_batches": 2, "gradient_clipping": 0.05},
    "offload": {"zero": {"offload_optimizer": CPU, "offload_param": CPU}, "micro_batches": 2},
    "loss.backward": {"direct": True},
}


@pytest.mark.core
@pytest.mark.parametrize("option", OPTIONS)
@on_ranks
@uneven_ranks()
def test_options(option):
    train_alike(Model(own_path, "nonreentrant"), steps=4, **OPTIONS[option])


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@on_ranks
@uneven_ranks()
def test_low_precision(name, dtype):
    """The reference is a stock job in which every rank calls every block, and multiplies the unwanted ones by zero."""

    def picking(model, a, b, pads):
        x = model.stem(a)
        for index, block in enumerate(model.blocks):
            if (is_wanted := index % 2 == own_rank()) or pads:
                x = x + is_wanted * block(x)
        return x.float().pow(2).mean()

    config = {name: {"enabled": True, **({"initial_scale_power": 4} if name == "fp16" else {})}}
    with stock():
        expected = train(Model(functools.partial(picking, pads=True)), dtype=dtype, **config).weights
    weights = train(Model(functools.partial(picking, pads=False)), dtype=dtype, **config).weights
    assert distance(expected, weights, trainable(Model().to(device()))) <= 4 * torch.finfo(dtype).eps / 2


@uneven_ranks()
def train_with_prefetch():
    train_alike(Model(own_path, "reentrant", width=5), zero=PREFETCH)


@pytest.mark.parametrize("size", [3, *ranks.slow(4)])
def test_more_ranks(size):
    ranks.run(train_with_prefetch, size=size, fresh=True)


@pytest.mark.core
@on_ranks
@uneven_ranks()
def test_unequal_sampling_with_the_loops_own_collectives():
    def loop(model, backward, a, b):
        is_engine = model is not loops.bare(model)
        with torch.no_grad():
            score = [model(b * turn, a) for turn in range(1, 2 + 2 * own_rank())][-1]
        with deepspeed.zero.GatheredParameters(weight := loops.bare(model).stem.weight):
            score = score + weight.detach().mean()
        loss = model(a, b) * score.sigmoid()
        if is_engine:
            dist.all_reduce(loss.detach().clone())
        backward(loss)
        if is_engine:
            dist.barrier()

    train_alike(Model(own_path), loop, zero=PREFETCH)


@on_ranks
@uneven_ranks()
def test_an_even_job_exchanges_about_once_for_each_gather():
    from zero3_ckpt._uneven.negotiation import Negotiation

    with engine_for(Model(depth=8), PREFETCH) as engine:
        take_steps(engine)
        with mock.patch.object(Negotiation, "_round", autospec=True, side_effect=Negotiation._round) as rounds:
            take_steps(engine)
    assert rounds.call_count <= 4 * (8 + 1) + 8


@on_ranks
@uneven_ranks()
def test_all_ranks_drop_a_batch_although_they_then_make_different_numbers_of_calls():
    def program(job):
        engine = job.engine(stack())
        for step in range(3):
            engine.backward(sum(engine(job.batch(step + call)).pow(2).mean() for call in range(1 + dist.get_rank())))
            if step == 1:
                engine.module.zero_grad()
            else:
                engine.step()
        return weights(engine)

    assert_like_plain(program)


@on_ranks(fresh=True)
@uneven_ranks()
def test_a_batch_that_one_rank_drops_alone_is_an_error_on_every_rank():
    with engine_for(Model()) as engine:
        engine.backward(engine(*batch(0)))
        if dist.get_rank() == 0:
            engine.zero_grad()
        with pytest.raises(zero3_ckpt.RankMismatchError, match="discarded different things"):
            take_steps(engine)
        assert engine.global_steps == 0


@on_ranks(fresh=True)
@uneven_ranks()
def test_a_skipped_step_is_an_error_on_every_rank():
    with engine_for(Model()) as engine:
        engine.backward(engine(*batch(0)))
        with pytest.raises(zero3_ckpt.RankMismatchError, match="(?s)skipped.*rank 0 .*step.*rank 1 .*backward"):
            engine.step() if dist.get_rank() == 0 else take_steps(engine)
        assert engine.global_steps == 0


@on_ranks(fresh=True)
@uneven_ranks()
def test_ranks_that_set_different_timeouts_are_refused_and_can_go_on():
    with engine_for(Model()) as engine:
        for timeouts in [(1800, 600), (1, 2)]:  # The first is the default.
            with pytest.raises(zero3_ckpt.RankMismatchError, match=f"Rank {1 - dist.get_rank()} has not set"):
                zero3_ckpt.check_ranks(engine, timeout=timeouts[dist.get_rank()])
            take_steps(engine)
        zero3_ckpt.check_ranks(engine, timeout=30)
        take_steps(engine)
        assert engine.global_steps > 0


@on_ranks(fresh=True)
@uneven_ranks()
def test_no_round_gives_up_sooner_than_stocks_collectives():
    connecting = mock.patch("zero3_ckpt._uneven.negotiation.HostGroup", side_effect=HostGroup)
    with connecting as connect, engine_for(Model()) as engine:
        take_steps(engine)
    assert min(call.args[-1] for call in connect.call_args_list) >= dist.default_pg_timeout.total_seconds()


@on_ranks(fresh=True)
def test_the_option_on_one_rank_only():
    if dist.get_rank() == 1:
        with engine_for(Model()):
            return dist.barrier()
    impatient = mock.patch("zero3_ckpt._uneven.negotiation._SETUP_TIMEOUT", 1)
    refusal = pytest.raises(zero3_ckpt.RankMismatchError, match="set on rank 0, but rank 1 runs without")
    with uneven_ranks(), impatient, refusal, engine_for(Model()):
        pass
    dist.barrier()


@on_ranks(fresh=True)
@uneven_ranks()
def test_a_late_rank_is_not_taken_for_one_without_the_option():
    def late(channel, negotiation=connect.Negotiation):
        time.sleep(dist.get_rank())
        return negotiation(channel)

    impatient = mock.patch("zero3_ckpt._uneven.negotiation._SETUP_TIMEOUT", 0.5)
    with impatient, mock.patch.object(connect, "Negotiation", late), engine_for(Model()) as engine:
        take_steps(engine)
        assert engine.global_steps > 0


def pass_bits(name):
    rank, size = dist.get_rank(), dist.get_world_size()
    group = HostGroup(f"{name}/{size}", tuple(range(size)), 20)
    assert group.bitwise_or(1 << 8000 * rank, 8000 * size) == sum(1 << 8000 * other for other in range(size))
    dist.barrier()
    return group


def pass_bits_once():
    pass_bits("once")


@pytest.mark.parametrize("size", [2, *ranks.slow(3, 5)])
def test_bits_reach_every_rank(size):
    ranks.run(pass_bits_once, size=size)


@on_ranks
def test_a_rank_hears_at_once_that_the_other_has_left():
    group = pass_bits("leaving")
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="closed|reset|Broken"):
            group.bitwise_or(1, 1)


@on_ranks
def test_an_address_that_the_others_cannot_reach_names_the_variable():
    refusing = mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("connection refused"))
    anew = mock.patch.dict(connect._negotiations, clear=True)
    with uneven_ranks(), refusing, anew, pytest.raises(zero3_ckpt.Zero3CkptError, match="set GLOO_SOCKET_IFNAME"):
        train(Model())
