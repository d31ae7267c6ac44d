"""Ranks that write or read together are not misjudged, and a rank that is alone is told so."""

import io
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import zero3_ckpt
from tests.support import ranks
from tests.support.jobs import ROOMY, Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks, slow
from tests.support.training import device, uneven_ranks
from zero3_ckpt._channel import channel, meetings, network
from zero3_ckpt._channel.link import Link

pytestmark = pytest.mark.core


def trained(job):
    engine = job.engine(model := stack())
    job.train(engine, 1)
    return engine, model


@on_ranks(size=3, timeout=60)
def test_a_write_after_two_ranks_have_used_send_and_recv():
    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 1:
            dist.send(torch.ones(1, device=device()), 0)
        if dist.get_rank() == 0:
            dist.recv(torch.ones(1, device=device()), 1)
            time.sleep(1.5)
        model[0][0].weight.data.mul_(0.5)
        return weights(engine)

    assert_like_plain(program)


@on_ranks(timeout=60)
def test_a_write_while_another_thread_has_started_a_collective():
    group = dist.new_group(backend="gloo")

    def program(job):
        engine, model = trained(job)
        thread = threading.Thread(target=dist.barrier, args=(group,))
        if dist.get_rank() == 1:
            thread.start()
            time.sleep(1.5)
        model[0][0].weight.data.mul_(0.5)
        if dist.get_rank() == 0:
            thread.start()
        thread.join()
        return weights(engine)

    assert_like_plain(program)


@on_ranks(timeout=60)
def test_a_write_on_rank_zero_before_initialize_is_refused():
    def program(job):
        saved = stack().state_dict()
        with job.init():
            model = stack()
        before = weights(model)
        if dist.get_rank() == 0:
            with pytest.raises(zero3_ckpt.RankMismatchError, match="rank 1 has gone on"):
                model.load_state_dict(saved)
        torch.testing.assert_close(weights(job.engine(model)), before)

    Job().run(program)


@on_ranks(timeout=60)
@uneven_ranks()
def test_with_uneven_ranks_a_lone_write_is_refused_and_a_late_one_is_not():
    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 0 and not job.is_plain:
            with pytest.raises(zero3_ckpt.RankMismatchError, match="same change on every rank"):
                model[0][0].weight.data.zero_()
        dist.barrier()
        for _ in range(2 * dist.get_rank()):
            engine(job.batch(0))
        model[0][0].weight.data.mul_(0.5)
        return weights(engine)

    assert_like_plain(program)


@on_ranks(timeout=60)
def test_rank_zero_evaluates_a_parametrization_while_it_initialises_alone():
    def program(job):
        with job.init():
            layer = nn.utils.parametrizations.weight_norm(stack()[0][0])
        with job.gathered([layer.bias], modifier_rank=0), torch.no_grad():
            if dist.get_rank() == 0 or job.is_plain:
                layer.bias.copy_(layer.weight[0])
        return weights(layer)["0.bias"]

    assert_like_plain(program)


@on_ranks(fresh=True, timeout=60)
def test_a_read_after_one_that_was_interrupted_while_the_other_rank_stalled():
    def program(job):
        engine, model = trained(job)
        expected, processes = weights(engine), [None, None]
        dist.all_gather_object(processes, os.getpid())
        if dist.get_rank() == 0:
            model[0][0].weight.sum()
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            os.kill(processes[1], signal.SIGSTOP)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                model[1][0].weight.sum()
            threading.Timer(0.3, os.kill, (processes[1], signal.SIGCONT)).start()
            assert torch.equal(model[2][0].weight, expected["0.2.0.weight"])
        dist.barrier()

    Job().run(program)


def messages_for_logged_norms():
    def program(job):
        engine, model = trained(job)
        for reads in (1, 10):  # The first read also finds out that it is alone.
            with mock.patch.object(Link, "_send", autospec=True, side_effect=Link._send) as sent:
                dist.barrier()
                for _ in range(reads):
                    if dist.get_rank() == 0:
                        model[0][0].weight.norm()
                    job.train(engine, 1)
        return sent.call_count / reads

    keys = dist.distributed_c10d._get_default_store().num_keys
    Job().run(trained)
    keys_before = keys()
    return Job().run(program), keys() - keys_before


@pytest.mark.parametrize("size", [2, *slow(4, 8)])
def test_a_logged_norm_takes_one_question_and_one_answer_for_each_other_rank(size):
    assert ranks.run(messages_for_logged_norms, size=size, fresh=True) == [(size - 1, 0)] + [(1, 0)] * (size - 1)


@on_ranks(fresh=True, timeout=60)
def test_without_a_connection_a_job_trains_and_saves_and_a_read_says_why_it_cannot(tmp_path):
    def program(job):
        with mock.patch.object(network, "connect", return_value=None), pytest.warns(match="cannot connect to rank 0"):
            engine, model = trained(job)
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="no connection"):
            model[0][0].weight.sum()

    Job(False, ROOMY).run(program)


@pytest.mark.parametrize("wait", ["barrier", "handle"])
@on_ranks(timeout=60)
def test_a_lone_cast_sees_the_others_wait_on_the_thread_that_trains(wait):
    def program(job):
        engine = job.engine(model := stack())

        def train_and_cast():
            job.train(engine, 1)
            dtype = model.half()[0][0].weight.detach().clone().dtype if dist.get_rank() == 0 else torch.float16
            if wait == "barrier":
                dist.barrier()
            else:
                dist.all_reduce(job.batch(0), async_op=True).wait(timedelta(minutes=1))
            return dtype

        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(train_and_cast).result() == torch.float16

    Job().run(program)


@on_ranks(timeout=60)
def test_a_step_whose_hook_waits_for_a_reading_thread_gets_an_error():
    def program(job):
        engine, model = trained(job)
        with ThreadPoolExecutor(1) as thread:

            def hook(*_):
                with pytest.raises(zero3_ckpt.Zero3CkptError, match="Wait for this read before engine.step"):
                    thread.submit(model[0][0].weight.tolist).result()

            inside_the_step = register_optimizer_step_pre_hook(hook)  # An optimizer's own hooks run outside it.
            with inside_the_step, mock.patch.multiple(channel, SILENT_WAIT=0.1, LONGEST_CHANGE=0.1):
                job.train(engine, 1)

    Job().run(program)


@on_ranks(timeout=60)
def test_a_refusal_that_was_caught_does_not_replace_a_later_error():
    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 0:
            with pytest.raises(zero3_ckpt.RankMismatchError):
                model[0][0].weight.data.zero_()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            engine(job.batch(0, 3, 5))

    Job().run(program)


@on_ranks(fresh=True, timeout=60)
def test_after_a_step_that_raised_on_one_rank_no_read_mixes_shards_and_a_new_engine_works():
    def abandon(job):
        engine, model = trained(job)
        if dist.get_rank() == 0:
            with register_optimizer_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                job.train(engine, 1)
            with pytest.raises(zero3_ckpt.Zero3CkptError, match="raised on only some ranks"):
                model[0][0].weight.tolist()
        else:
            job.train(engine, 1)
        dist.barrier()

    def program(job):
        engine, model = trained(job)
        model[0][0].weight.data.mul_(0.5)
        return weights(engine)

    Job().run(abandon)
    assert_like_plain(program)


@pytest.mark.parametrize("first", ["all_reduce", *slow("recv")])
@on_ranks(timeout=60)
def test_a_forward_that_begins_by_waiting_for_a_rank_which_has_logged_alone(first):
    def wait_for_rank_zero(x):
        if first == "all_reduce":
            dist.all_reduce(x.clone())
        else:
            dist.recv(x.clone(), 0) if dist.get_rank() else dist.send(x, 1)
        return x

    def program(job):
        engine, model = trained(job)
        layers = nn.Sequential(*model).forward
        model.forward = lambda x: layers(wait_for_rank_zero(x))
        if dist.get_rank() == 0:
            model[0][0].weight.norm()
        with torch.no_grad():
            return engine(job.batch(1))

    assert_like_plain(program)


@on_ranks(timeout=60)
def test_a_lone_cast_sees_the_others_wait_after_another_thread_has_called_the_model():
    def program(job):
        engine, model = trained(job)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(torch.no_grad()(engine), job.batch(1)).result()
            if dist.get_rank() == 0:
                assert model.half()[0][0].weight.detach().clone().dtype == torch.float16
            dist.barrier()

    Job().run(program)


@on_ranks(fresh=True, timeout=60)
def test_a_time_limit_of_the_programs_own_ends_a_wait_for_other_ranks(tmp_path):
    def time_out(*_):
        raise TimeoutError("the program's own")

    def program(job):
        engine, _ = trained(job)
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, time_out)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(TimeoutError, match="the program's own"):
                engine.save_checkpoint(tmp_path)
        dist.barrier()

    Job().run(program)


@on_ranks(size=3, timeout=60)
def test_a_save_waits_for_slow_ranks_that_have_sent_each_other_something(tmp_path):
    def program(job):
        engine, _ = trained(job)
        if (rank := dist.get_rank()) > 0:
            (dist.isend if rank == 1 else dist.irecv)(torch.ones(1, device=device()), 3 - rank).wait()
            time.sleep(3)
        with mock.patch.dict(meetings.BLOCKED_AFTER, {meetings.Kind.REQUIRED: 0.5}):
            engine.save_checkpoint(tmp_path)
        assert (tmp_path / "latest").exists()

    Job().run(program)


@on_ranks(timeout=60)
@uneven_ranks()
def test_with_uneven_ranks_a_writer_says_what_it_waits_for():
    def program(job):
        _, model = trained(job)
        with mock.patch.object(channel, "SILENT_WAIT", 0.1), redirect_stderr(io.StringIO()) as said:
            if dist.get_rank() == 1:
                time.sleep(2)
            model[0][0].weight.data.zero_()
        assert dist.get_rank() == 1 or "rank 0 is about to change, save or load weights" in said.getvalue()

    Job().run(program)


@on_ranks(timeout=60)
def test_a_step_hook_reads_while_another_thread_has_started_a_collective():
    group = dist.new_group(backend="gloo")

    def program(job):
        engine, model = trained(job)
        expected, found = weights(engine)["0.0.0.weight"], []

        def hook(*_):
            thread = threading.Thread(target=dist.barrier, args=(group,))
            if dist.get_rank() == 1:
                thread.start()
                time.sleep(0.5)
            found.append(model[0][0].weight.detach().clone())
            if dist.get_rank() == 0:
                thread.start()
            thread.join()

        with register_optimizer_step_pre_hook(hook):
            job.train(engine, 1)
        assert torch.equal(found[0], expected)

    Job().run(program)


@on_ranks(timeout=60)
def test_training_goes_on_after_an_interrupted_lone_call():
    def interrupt(*_):
        raise KeyboardInterrupt

    def program(job):
        engine, model = trained(job)
        if dist.get_rank() == 0:
            model[0][0].weight.norm()
            with model[1].register_forward_pre_hook(interrupt), torch.no_grad(), pytest.raises(KeyboardInterrupt):
                model(job.batch(0))
        dist.barrier()
        job.train(engine, 1)
        return weights(engine)

    assert_like_plain(program)


@on_ranks(fresh=True, timeout=90)
def test_reads_that_are_interrupted_anywhere_leave_no_lock_held():
    def program(job):
        engine, model = trained(job)
        expected, weight = weights(engine)["0.0.0.weight"], model[0][0].weight
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for _ in range(2000):
                interrupt_reads_of(weight)
            with ThreadPoolExecutor(1) as thread:
                assert torch.equal(thread.submit(weight.data.clone).result(), expected)
        dist.barrier()

    def interrupt_reads_of(weight):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
            for _ in range(20):  # Python ignores an exception in a finalizer.
                weight.data.clone()
            signal.setitimer(signal.ITIMER_REAL, 0)

    Job().run(program)
