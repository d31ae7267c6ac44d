"""A signal that comes in the middle of a forward, a step or a save leaves a checkpoint that loads."""

import signal
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import Job, assert_like_plain, stack, weights
from tests.support.ranks import on_ranks
from tests.support.training import uneven_ranks
from zero3_ckpt._uneven import host_group

pytestmark = pytest.mark.core


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signalling_once(function, number):
    def signal_and_call(*args, **kwargs):
        if pending:
            signal.raise_signal(pending.pop())
        return function(*args, **kwargs)

    pending = [number]
    return signal_and_call


def loaded(job, folder, tag=None):
    engine = job.engine(stack())
    engine.load_checkpoint(folder, tag)
    return weights(engine)


@on_ranks
def test_ctrl_c_lets_the_step_finish():
    def program(job):
        job.train(engine := job.engine(stack()), 2)
        if job.is_plain:
            job.train(engine, 1)
            return weights(engine)
        interrupting = signalling_once(engine.optimizer._post_step, signal.SIGINT)
        with (
            handling(signal.SIGINT, signal.default_int_handler),
            mock.patch.object(engine.optimizer, "_post_step", interrupting),
            pytest.raises(KeyboardInterrupt),
        ):
            job.train(engine, 1)
        assert engine.global_steps == 3
        return weights(engine)

    assert_like_plain(program)


@on_ranks(timeout=60)
def test_a_handler_may_save_although_ranks_get_the_signal_at_different_layers(tmp_path):
    def program(job):
        job.train(engine := job.engine(model := stack()), 1)
        model[dist.get_rank() + 1][0].weight.register_hook(signalling_once(lambda _: None, signal.SIGUSR1))
        with handling(signal.SIGUSR1, lambda *_: engine.save_checkpoint(tmp_path)):
            engine.backward(engine(job.batch(1)).sum())
        torch.testing.assert_close(loaded(job, tmp_path), weights(engine), atol=0, rtol=0)

    Job().run(program)


@on_ranks(fresh=True, timeout=60)
@uneven_ranks()
def test_ctrl_c_in_a_forward_leaves_uneven_ranks_in_step():
    def program(job):
        job.train(engine := job.engine(stack()), 1)
        if not job.is_plain:
            # Rank 1 is interrupted between the receive and the send of its first round.
            as_tensor = host_group._as_tensor
            calls = iter([as_tensor, signalling_once(as_tensor, signal.SIGINT)] if dist.get_rank() else [])
            with (
                handling(signal.SIGINT, signal.default_int_handler),
                mock.patch.object(host_group, "_as_tensor", lambda buffer: next(calls, as_tensor)(buffer)),
                suppress(KeyboardInterrupt),
                torch.no_grad(),
            ):
                engine(job.batch(0))
        job.train(engine, 1)
        return weights(engine)

    assert_like_plain(program)


@on_ranks
def test_a_timeout_interrupts_a_save(tmp_path):
    def program(job):
        engine, handler = job.engine(stack()), mock.Mock()

        def save(*args, save=torch.save, **options):
            signal.raise_signal(signal.SIGALRM)
            assert handler.called
            save(*args, **options)

        with handling(signal.SIGALRM, handler), mock.patch("torch.save", save):
            engine.save_checkpoint(tmp_path)

    Job().run(program)


@on_ranks
def test_a_repeated_signal_does_not_wait():
    def program(job):
        def signal_twice(*_):
            for _ in range(2):
                signal.raise_signal(signal.SIGUSR1)
                seen.append(handler.call_count)

        engine, handler, seen = job.engine(stack()), mock.Mock(), []
        engine.basic_optimizer.register_step_post_hook(signal_twice)
        with handling(signal.SIGUSR1, handler):
            job.train(engine, 1)
        assert [*seen, handler.call_count] == [0, 1, 2]

    Job().run(program)


@pytest.mark.parametrize("tag", ["last", "preempted"])
@on_ranks
def test_a_handler_may_save_during_a_save(tag, tmp_path):
    def program(job):
        job.train(engine := job.engine(stack()), 1)
        with (
            handling(signal.SIGUSR1, lambda *_: engine.save_checkpoint(tmp_path, tag)),
            mock.patch("torch.save", signalling_once(torch.save, signal.SIGUSR1)),
        ):
            engine.save_checkpoint(tmp_path, "last")
        for saved in ("last", tag):
            torch.testing.assert_close(loaded(job, tmp_path, saved), weights(engine), atol=0, rtol=0)

    Job().run(program)


@on_ranks
def test_a_handler_may_save_as_a_forward_begins(tmp_path):
    def program(job):
        job.train(engine := job.engine(stack()), 1)
        with (
            handling(signal.SIGUSR1, lambda *_: engine.save_checkpoint(tmp_path)),
            mock.patch.object(engine, "_start_timers", signalling_once(engine._start_timers, signal.SIGUSR1)),
        ):
            engine(job.batch(0))
        torch.testing.assert_close(loaded(job, tmp_path), weights(engine), atol=0, rtol=0)

    Job().run(program)
