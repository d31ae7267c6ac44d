"""Weights are never empty: their shapes, reads by one rank alone, and saving through libraries."""

import asyncio
import copy
import io
import os
import threading
import time
import traceback
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero3_ckpt
from tests.support import commands, ranks
from tests.support.jobs import OFFLOAD, PREFETCH, ROOMY, SETTINGS, WIDTH, Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, spread
from tests.support.second_device.streams import POOL_SIZE
from tests.support.training import peak_bytes, stock
from zero3_ckpt._access import guard, peers
from zero3_ckpt._access.weight import WeightAccess
from zero3_ckpt._channel.channel import Channel, open_channel


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def impatient():
    """A lone reader waits a second for the others before it goes on, which would slow these tests."""
    return mock.patch.object(peers, "_PATIENCE", 0.05)


def then_wait(program):
    """A rank that has destroyed its engine may drop its shards, while another is still reading."""

    def run(job):
        result = program(job)
        dist.barrier()
        return result

    return run


def trained(job):
    engine = job.engine(model := stack())
    job.train(engine, 1)
    return engine, model


def reads_of_every_kind(job):
    _, model = trained(job)
    if dist.get_rank() != dist.get_world_size() - 1:
        return {}
    weight, bias = model[1][0].weight, model[1][0].bias
    with torch.inference_mode():
        inferred = weight.t().contiguous().sum(0) + weight.data.reshape(2, -1).to(torch.float64).mean()
    assert repr(bias).startswith("Parameter containing") and f"{weight.data[0, 0]:.1f}"
    torch.save(weight, saved := io.BytesIO())
    return {
        "inferred": inferred.clone(),
        "list": torch.tensor(weight.tolist()),
        "numpy": torch.tensor(weight.detach()[1:, ::2].cpu().numpy()),
        "item": torch.tensor(bias[3].item()),
        "bits": weight.data.view(torch.int16)[:, 1::2].float() // 8,
        "chunks": torch.cat(weight.data.chunk(2)[::-1]),
        "norms": torch.stack(torch._foreach_norm(list(model.parameters()))).detach(),
        "linear": nn.functional.linear(job.batch(0), weight, bias).detach(),
        "pickled": torch.load(io.BytesIO(saved.getvalue()), map_location="cpu").detach(),
        "copy": copy.deepcopy(model)(job.batch(0)).detach(),
    }


def norms_logged_while_the_others_go_on(job):
    engine, model = trained(job)
    norms = []
    for _ in range(3):
        if dist.get_rank() == 0:
            norms += [parameter.norm().detach() for parameter in model.parameters()]
        job.train(engine, 1)
    return norms, weights(engine)


def ranks_that_read_different_weights(job):
    _, model = trained(job)
    return [model[(dist.get_rank() + index) % 3][0].weight.detach().clone() for index in range(3)]


def data_that_is_swapped_and_put_back(job):
    engine, model = trained(job)
    backup = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = torch.ones_like(parameter)
    with torch.no_grad():
        swapped = engine(job.batch(0))
    for parameter, data in zip(model.parameters(), backup, strict=True):
        parameter.data = data
    job.train(engine, 1)
    return swapped, weights(engine)


def values_given_to_other_tensors(job):
    _, model = trained(job)
    weight, parameter, buffer = model[1][0].weight, nn.Parameter(job.batch(0)), job.batch(0)
    parameter.data = weight.data
    buffer.data = weight
    made = [nn.Parameter(weight), nn.Parameter(weight.data[:2]), type(weight)(weight.detach())]
    assert all(type(tensor) is nn.Parameter for tensor in made)
    return [tensor.detach() + 0 for tensor in (parameter, buffer, *made)]


def collectives_on_weights(job):
    engine, model = trained(job)
    dist.broadcast(model[0][0].weight.data, 0)
    dist.all_reduce(model[1][0].weight.data)
    return weights(engine)


class Calibrated(nn.Linear):
    factor = None

    def forward(self, x):
        if self.factor is not None:
            self.weight.data.mul_(self.factor)
        return super().forward(x)


def writes_in_calls_without_gradients(job):
    engine = job.engine(model := stack(layer=Calibrated))
    job.train(engine, 2)
    for factor in (None, None, None, None, 0.5, None):
        model[1][0].factor = factor
        with torch.no_grad():
            engine(job.batch(0))
    job.train(engine, 1)
    return weights(engine)


def calls_after_a_lone_read(job):
    engine, model = trained(job)
    outputs = []
    for is_alone in (True, False):
        if dist.get_rank() == 0:
            outputs.append(model[0][0].weight.detach().clone())
        if dist.get_rank() == 0 or not is_alone:
            with torch.no_grad():
                outputs += [model(job.batch(step)) for step in range(2)]
        dist.barrier()
        job.train(engine, 1)
    return outputs, weights(engine)


PROGRAMS = [
    reads_of_every_kind, norms_logged_while_the_others_go_on, ranks_that_read_different_weights,
    data_that_is_swapped_and_put_back, values_given_to_other_tensors, collectives_on_weights,
    writes_in_calls_without_gradients, calls_after_a_lone_read,
]  # fmt: skip


@pytest.mark.core
@pytest.mark.parametrize(("program", "setting"), spread(PROGRAMS, SETTINGS))
@on_ranks
def test_plain_code_works_on_sharded_weights(program, setting):
    with impatient():
        assert_like_plain(then_wait(program), SETTINGS[setting])


@pytest.mark.parametrize("option", ["ZERO3_CKPT_UNEVEN_RANKS=1", "ZERO3_CKPT_EAGER_REDUCE=0"])
@on_ranks
def test_a_lone_read_leaves_the_training_alone_under_each_option(option):
    with impatient(), mock.patch.dict(os.environ, [option.split("=")]):
        assert_like_plain(norms_logged_while_the_others_go_on, PREFETCH)


def save_and_compare(library, zero):
    from tests.support import savers

    with impatient():
        assert_like_plain(getattr(savers, f"with_{library}"), zero, tolerance=1e-4)


LIBRARIES = ["torch", "safetensors", "transformers", "peft", "diffusers", "sentence_transformers"]
PLACES = {
    "two_ranks": ({}, {}),
    "three_ranks": ({}, {"size": 3}),
    "offload": (OFFLOAD, {}),
    "second_device": ({}, {"on_second_device": True}),
}


@pytest.mark.parametrize("place", ["two_ranks", *ranks.slow(*list(PLACES)[1:])])
@pytest.mark.parametrize("library", [*LIBRARIES[:4], *ranks.slow(*LIBRARIES[4:])])
def test_rank_zero_saves_alone(library, place):
    zero, options = PLACES[place]
    ranks.run(save_and_compare, library, zero, **options)


@on_ranks(on_second_device=True)
def test_the_serving_thread_shares_its_stream_with_nothing_that_waits_for_a_collective():
    def program(job):
        _, model = trained(job)
        accelerator = deepspeed.get_accelerator()
        last_taken = accelerator.Stream().stream_id
        for parameter in model.parameters():
            parameter.data.mul_(0.5)
        # Reads and writes take no stream from the pool, which would soon come round to those that are in use.
        pool = [accelerator.Stream().stream_id for _ in range(POOL_SIZE)]
        assert pool[-1] == last_taken
        if dist.get_rank() == 0:
            model[0][0].weight.sum()
        dist.barrier()
        assert open_channel(dist.group.WORLD)._server._stream.stream_id not in pool

    with impatient():
        Job().run(program)


@on_ranks(on_second_device=True)
def test_no_copy_to_the_host_waits_behind_a_collective(tmp_path):
    """The second device raises at such a copy."""

    def program(job):
        engine = job.engine(model := stack())
        job.train(engine, 2)
        model[0].requires_grad_(False)
        job.train(engine, 1)
        model[1][0].weight.data.mul_(0.5)
        if not job.is_plain:
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
        with torch.no_grad():
            return [engine(job.batch(step)) for step in range(2)], model[1][0].weight.tolist(), weights(engine)

    assert_like_plain(program, ROOMY)


@on_ranks
def test_shapes_and_a_state_dict_gather_nothing():
    def program(job):
        with job.init():
            model = stack()
        with spy_on(WeightAccess, "read") as reads:
            state = model.state_dict()
            tensors = [*model.parameters(), *state.values(), state["0.0.weight"].t()[1:]]
            found = [(t.shape, t.ndim, t.numel(), t.stride(), len(t), t.nbytes, t.is_contiguous()) for t in tensors]
            found += [torch.zeros_like(tensor).shape for tensor in tensors]
            found.append(len({tensor.untyped_storage().data_ptr() for tensor in tensors}))
        assert not reads.called
        return found

    assert Job().run(program) == Job(is_plain=True).run(program)


@on_ranks
def test_a_read_by_all_ranks_is_an_all_gather_even_after_lone_ones():
    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 0:
            with impatient():
                model[0][0].weight.sum()
        job.train(engine, 1)
        for _ in range(2):
            with spy_on(Channel, "fetch") as lone_reads:
                for parameter in model.parameters():
                    parameter.sum()
            job.train(engine, 1)
        assert not lone_reads.called

    with mock.patch.object(peers, "_PATIENCE", 5):
        Job().run(program)


@on_ranks
def test_ranks_read_together_again_after_a_lone_save_and_a_barrier():
    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 0:
            with impatient():
                torch.save(model.state_dict(), io.BytesIO())
        for _ in range(2):  # In the first round, rank 0 has to see that it is no longer alone.
            dist.barrier()
            with spy_on(Channel, "fetch") as lone_reads:
                for parameter in model.parameters():
                    parameter.sum()
        dist.barrier()
        assert not lone_reads.called

    with mock.patch.object(peers, "_PATIENCE", 5):
        Job().run(program)


@on_ranks
def test_a_lone_read_waits_for_a_rank_that_is_still_in_its_step():
    def program(job):
        engine = job.engine(model := stack())
        if dist.get_rank() == 1 and not job.is_plain:
            write_shards = engine.optimizer._reassign_or_swap_out_partitioned_parameters
            engine.optimizer._reassign_or_swap_out_partitioned_parameters = lambda *args: (
                time.sleep(0.4) or write_shards(*args)
            )
        job.train(engine, 1)
        return model[0][0].weight.detach().clone() if dist.get_rank() == 0 else None

    with impatient():
        assert_like_plain(then_wait(program))


@on_ranks
def test_a_background_thread_saves_while_the_ranks_wait():
    def program(job):
        _, model = trained(job)
        file = io.BytesIO()
        saver = threading.Thread(target=torch.save, args=(model.state_dict(), file))
        saver.start()
        dist.barrier()
        saver.join()
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")

    assert_like_plain(program)


@on_ranks(size=ranks.SIMULATED)
def test_using_a_state_dict_holds_one_weight_at_a_time():
    def peak(job):
        model = job.engine(nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)))).module
        return peak_bytes(lambda: [value.norm() for value in model.state_dict().values()])

    assert 4 * 128**2 <= Job().run(peak) < 3 * 4 * 128**2


@pytest.mark.parametrize("zero", [{}, ROOMY], ids=["lean", "roomy"])
@on_ranks
def test_a_training_step_never_reaches_the_guard(zero):
    def program(job):
        engine, _ = trained(job)
        batch, uses = job.batch(0), []
        original = guard.Guarded.__torch_function__

        def count(cls, function, *args, **kwargs):
            uses.append(str(traceback.extract_stack(limit=3)[:2]))
            return original(function, *args, **kwargs)

        with mock.patch.object(guard.Guarded, "__torch_function__", classmethod(count)):
            engine.backward(engine(batch).sum())
            engine.step()
        assert not uses, "\n".join(set(uses))

    Job(False, zero).run(program)


@on_ranks
def test_a_checkpoint_has_the_files_and_sizes_that_it_has_on_stock(tmp_path):
    def program(job, folder):
        with job.init():
            model = stack()
        model[0].requires_grad_(False)
        engine = job.engine(model)
        job.train(engine, 1)
        engine.save_checkpoint(folder, "tag")
        states = torch.load(folder / "tag/zero_pp_rank_0_mp_rank_00_model_states.pt", weights_only=False)
        return sorted(os.listdir(folder / "tag")), {name: (type(v), v.shape) for name, v in states["module"].items()}

    with stock():
        expected = Job().run(lambda job: program(job, tmp_path / "stock"))
    assert Job().run(lambda job: program(job, tmp_path / "patched")) == expected


@on_ranks
def test_deepspeeds_helpers_see_the_same_values():
    def program(job):
        engine, model = trained(job)
        weight = model[1][0].weight
        values = weight.detach().clone()
        torch.testing.assert_close(deepspeed.utils.safe_get_full_fp32_param(weight), values)
        with job.gathered([weight]):
            assert type(weight.data) is torch.Tensor and torch.equal(weight, values)
        assert weight.ds_status.name == "NOT_AVAILABLE" and weight.numel() == WIDTH**2
        engine.destroy()
        job.engines.clear()
        assert torch.equal(weight, values)

    Job().run(program)


@on_ranks
def test_what_cannot_work_on_a_view_says_so():
    def program(job):
        _, model = trained(job)
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="without the underscore"):
            model[0][0].weight.data.t_()
        with pytest.raises(ValueError, match="read-only"):
            model[0][0].weight.data.numpy(force=True)[0] = 0

    Job().run(program)


ENDS = {
    "finished": "rank 0 is right: True",
    "destroyed": "rank 0 is right: True",
    "killed": "could not get the other ranks' shards",
    "fails": "exitcode: 3",
}


@pytest.mark.slow
@pytest.mark.parametrize("how", ENDS)
def test_the_other_rank_has_come_to_its_end(how):
    variables = {"SCRIPT": str(commands.ROOT / "tests/support/exit_job.py"), "RANKS": "2"}
    launcher = commands.ROOT / "launch/torchrun.sh"
    code, output = commands.command(launcher, how, ranks.backend_for(2), timeout=90, **variables)
    assert (code != 0) == (how == "fails") and (ENDS[how] in output or "exitcode  : 3" in output), output[-6000:]


@on_ranks
def test_the_empty_tensors_of_a_stock_state_dict_load_without_effect():
    def program(job):
        engine = job.engine(model := nn.Sequential(stack(), nn.BatchNorm1d(WIDTH, affine=False)))
        before = weights(engine)
        state = {name: torch.empty(0) for name, _ in model.named_parameters()}
        state |= {name: torch.full_like(buffer, 3) for name, buffer in model.named_buffers()}
        with pytest.warns(zero3_ckpt.Zero3CkptWarning, match="keep their values"):
            model.load_state_dict(state)
        assert (model[1].running_mean == 3).all()
        torch.testing.assert_close(weights(engine), before)

    Job().run(program)


@pytest.mark.slow
@on_ranks(fresh=True, timeout=60)
def test_a_rank_reads_alone_although_the_program_has_chosen_uvloop():
    import uvloop

    def program(job):
        model = job.engine(stack()).module
        found = model[0][0].weight.detach().clone() if dist.get_rank() == 0 else None
        dist.barrier()
        return found

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    assert_like_plain(program)
