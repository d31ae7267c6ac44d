"""Scripts for accelerate do what they do under DDP, and those that were written for DeepSpeed what they do on stock."""

import contextlib
import functools
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import ranks, training
from tests.support.frameworks import Script, assert_like_ddp, assert_like_stock, llama
from tests.support.jobs import OFFLOAD, SETTINGS, our_warnings, stack, weights
from tests.support.ranks import on_ranks
from zero3_ckpt._channel import network
from zero3_ckpt._frameworks import first_step, libraries


class Run:
    """What a script has after `prepare`."""

    def __init__(self, job, optimizer=training.adamw, micro_batches=1, seed=0):
        torch.manual_seed(seed)
        self.job, self.module = job, stack()
        self.accelerator = job.accelerator(gradient_accumulation_steps=micro_batches)
        self.given = optimizer(self.module)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.given, 0.9)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(self.module, self.given, scheduler)

    def loss(self, index):
        batch = self.job.batch(index).to(self.module[0][0].weight.dtype)
        return 10 * (self.model(batch).float() - index).pow(2).mean()

    def backward(self, index):
        self.accelerator.backward(self.loss(index))

    def clip(self, limit, order=2):
        return self.accelerator.clip_grad_norm_(self.module.parameters(), limit, order)

    def step(self):
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()


def clips(run, index):
    run.backward(index)
    norm = run.clip(0.5 if index % 2 else 1000)
    run.step()
    return norm


def clips_and_masks(run, index):
    run.backward(index)
    norms = [run.clip(0.5)]
    run.module[2][0].weight.grad[:5] = 0
    norms.append(run.clip(0.05, order=torch.inf))
    run.step()
    return norms


def clips_a_part_and_values(run, index):
    run.backward(index)
    norm = run.accelerator.clip_grad_norm_(run.module[2].parameters(), 0.5)
    run.accelerator.clip_grad_value_(run.module.parameters(), 0.1)
    run.step()
    return norm


def accumulates_by_hand(run, index):
    is_last = index % 3 == 2
    with contextlib.nullcontext() if is_last else run.model.no_sync():
        run.backward(index)
    if is_last:
        run.clip(0.5)
        run.step()


def skips_batches(run, index):
    run.backward(index)
    if index in (0, 3):
        (run.optimizer if index else run.model).zero_grad()
    else:
        run.step()


def steps_the_given_optimizer(run, index):
    run.given.zero_grad()
    run.backward(index)
    run.given.step()


def passes_a_closure(run, index):
    run.optimizer.step(lambda: run.backward(index))
    run.optimizer.zero_grad()


LOOPS = [
    clips,
    clips_and_masks,
    clips_a_part_and_values,
    accumulates_by_hand,
    skips_batches,
    steps_the_given_optimizer,
    passes_a_closure,
]


def train(loop, job, batches=6, **options):
    run = Run(job, **options)
    results = [loop(run, index) for index in range(batches)]
    return weights(run.module), results


@pytest.mark.parametrize(("loop", "setting"), ranks.spread(LOOPS, list(SETTINGS)))
@on_ranks
def test_a_loop_matches_ddp(loop, setting):
    assert_like_ddp(functools.partial(train, loop), SETTINGS[setting])


def accumulates(run, index):
    with run.accelerator.accumulate(run.model):
        if index == 3:  # This batch loses its last backward.
            pass
        elif index == 7:  # This one is dropped before it.
            run.optimizer.zero_grad()
            return
        else:
            run.backward(index)
        if index == 5:  # And this one after it.
            run.optimizer.zero_grad()
            return
        if run.accelerator.sync_gradients:
            run.clip(0.5)
        run.step()


@pytest.mark.parametrize("setting", ["lean", "offload"])
@on_ranks
def test_accumulation_with_bad_batches_matches_ddp(setting):
    def program(job):
        # DDP averages only in the last backward, so with equal batches it does not matter that one is left out.
        job.batch = lambda index: training.batch(index, rank=0)[0].repeat(1, 2)
        return train(accumulates, job, batches=10, micro_batches=2)

    assert_like_ddp(program, SETTINGS[setting])


@pytest.mark.skipif(ranks.release() < (0, 18, 3), reason="DeepSpeed needs its own backward")
@on_ranks
def test_a_plain_backward_trains_or_raises():
    def loop(run, index):
        with run.accelerator.accumulate(run.model):
            run.loss(index).backward()
            run.step()

    assert_like_ddp(functools.partial(train, loop))
    with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"Call accelerator.backward\(loss\)"):
        Script().run(functools.partial(train, loop, batches=12, micro_batches=2))


@on_ranks
def test_a_gan_with_two_accelerators_matches_ddp():
    def program(job):
        generator, critic = Run(job), Run(job, seed=1)
        for index in range(3):
            critic.optimizer.zero_grad()
            critic.backward(index)
            generator.accelerator.clip_grad_norm_(critic.module.parameters(), 0.5)
            critic.optimizer.step()
            generator.accelerator.backward(critic.model(generator.model(job.batch(index))).sum())
            generator.step()
            if index == 1:  # One backward trains both.
                for run in (generator, critic):
                    run.optimizer.zero_grad()
                generator.accelerator.backward(critic.model(generator.model(job.batch(7))).sum())
                for run in (generator, critic):
                    run.optimizer.step()
                    run.optimizer.zero_grad()
        return weights(generator.module, critic.module)

    assert_like_ddp(program)


@pytest.mark.parametrize("is_uneven", [False, True])
@on_ranks
def test_the_main_process_validates_alone(tmp_path, is_uneven):
    """It also loads a model, which transformers would build under `zero.Init`."""
    import transformers

    def program(job):
        run, outputs = Run(job), []
        for index in range(6):
            clips(run, index)
            if index in (0, 1, 5) and run.accelerator.is_main_process:
                with torch.no_grad():
                    outputs += [run.module(job.batch(9)) for _ in range(2)]
            elif index == 3:
                with torch.no_grad():
                    outputs.append(run.module(job.batch(9)))
        config = transformers.integrations.HfDeepSpeedConfig({} if job.is_plain else training.make_config())
        if run.accelerator.is_main_process:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            outputs.append(loaded.generate(torch.tensor([[1, 5]]), max_new_tokens=3, do_sample=False))
        clips(run, 6)
        result = weights(run.module)
        run.accelerator.free_memory()
        if run.accelerator.is_main_process:
            built = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
            assert not hasattr(built.norm.weight, "ds_id")
        dist.barrier()
        assert hasattr(transformers.AutoModel.from_pretrained(tmp_path).norm.weight, "ds_id") == config.is_zero3()
        return result, outputs

    if dist.get_rank() == 0:
        llama().save_pretrained(tmp_path)
    dist.barrier()
    with training.uneven_ranks() if is_uneven else contextlib.nullcontext():
        assert_like_ddp(program)


@on_ranks
def test_diffusers_keeps_a_running_average():
    from diffusers.training_utils import EMAModel

    def program(job):
        run = Run(job)
        average = EMAModel(run.module.parameters(), decay=0.5)
        for index in range(3):
            clips(run, index)
            average.step(run.module.parameters())
        return average.shadow_params

    assert_like_ddp(program)


# Clipping


@pytest.mark.parametrize(("configured", "asked"), [("auto", None), (None, None), ("auto", 5.0), (0.2, 5.0), (5.0, 0.2)])
@on_ranks
def test_only_a_number_in_the_config_clips_by_itself(configured, asked):
    def loop(run, index):
        run.backward(index)
        for limit in (asked, configured if run.job.is_plain else None):
            if isinstance(limit, float):
                run.clip(limit)
        run.step()

    assert_like_ddp(functools.partial(train, loop, optimizer=training.sgd), gradient_clipping=configured)


@on_ranks
def test_the_same_limit_clips_once():
    def loop(run, index):
        run.backward(index)
        run.clip(0.2)
        run.module[0][0].weight.grad.mul_(50)
        run.step()

    assert_like_ddp(functools.partial(train, loop, optimizer=training.sgd), gradient_clipping=0.2)


@pytest.mark.parametrize(
    "precision", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 13}}]
)
@on_ranks
def test_in_16_bits_the_clipping_is_stocks_own(precision):
    def loop(run, index):
        run.backward(index)
        norm = run.clip(0.2)
        run.step()
        was_skipped = run.accelerator.optimizer_step_was_skipped
        return was_skipped or (float(norm), float(run.model.get_global_grad_norm()))

    assert_like_stock(functools.partial(train, loop), gradient_clipping=0.2, **precision)


@pytest.mark.parametrize("micro_batches", [1, 2])
@on_ranks
def test_a_script_that_skips_overflowed_batches_trains_as_on_stock(micro_batches):
    def program(job):
        run = Run(job, optimizer=training.sgd, micro_batches=micro_batches)
        for index in range(8 * micro_batches):
            # On stock, `accumulate` fails in older releases of accelerate.
            run.accelerator.sync_gradients = (index + 1) % micro_batches == 0
            run.backward(index % 2)
            norm = run.clip(torch.inf) if run.accelerator.sync_gradients else None
            if norm is None or torch.as_tensor(norm).isfinite():
                run.optimizer.step()
            run.optimizer.zero_grad()
        assert run.model.optimizer.loss_scale < 2**18
        return weights(run.model)

    fp16 = {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}
    assert_like_stock(program, tolerance=2e-3, gradient_clipping=0.0, fp16=fp16)


@on_ranks
def test_the_overflow_flag_describes_the_batch_right_after_its_backward():
    def program(job):
        run, skipped = Run(job, optimizer=training.sgd), []
        for index in range(8):
            run.backward(index % 2)
            skipped.append(run.accelerator.optimizer_step_was_skipped)
            if not skipped[-1]:
                run.step()
        assert skipped[0] and not all(skipped)
        return weights(run.model), skipped

    fp16 = {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}
    assert_like_stock(program, tolerance=2e-3, gradient_clipping=0.0, fp16=fp16)


@pytest.mark.parametrize("zeroing_ranks", [(), (1,)], ids=["no_rank_zeroes", "one_rank_zeroes"])
@on_ranks(timeout=60)
def test_a_batch_that_is_not_finite_may_be_skipped_without_zero_grad_or_a_loss_scale(zeroing_ranks):
    def program(job):
        run = Run(job, optimizer=training.sgd)
        for index in range(4):
            run.accelerator.backward(run.loss(index) * (torch.nan if (index, dist.get_rank()) == (1, 1) else 1))
            if run.clip(1.0).isfinite():
                run.step()
            elif job.is_plain or dist.get_rank() in zeroing_ranks:
                run.optimizer.zero_grad()
        return weights(run.model)

    assert_like_ddp(program)


@pytest.mark.parametrize("guard", ["skips", "zeroes", "continues", "zeroes_and_clips"])
@on_ranks(timeout=60)
def test_one_rank_alone_may_drop_a_batch_that_has_overflowed(guard):
    def program(job):
        run = Run(job, optimizer=training.sgd)
        for index in range(4):
            loss = run.loss(index % 2) * (torch.nan if (index, dist.get_rank()) == (1, 1) else 1)
            run.accelerator.backward(loss)
            if loss.isnan() and guard == "continues":
                continue
            if loss.isnan() and guard.startswith("zeroes"):
                run.optimizer.zero_grad()
            if guard == "zeroes_and_clips":
                run.clip(1e6)
            if loss.isfinite() or guard.startswith("zeroes"):
                run.optimizer.step()
            run.scheduler.step()
            run.optimizer.zero_grad()
        return weights(run.model), run.scheduler.get_last_lr()

    fp16 = {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}
    assert_like_stock(program, tolerance=2e-3, gradient_clipping=0.0, fp16=fp16)


@pytest.mark.skipif(not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), reason="no such option yet")
@on_ranks(fresh=True)  # Older releases keep this autocast on for all later engines.
def test_all_ranks_hold_the_scheduler_when_one_skips_an_overflow_of_deepspeeds_autocast():
    def program(job):
        run = Run(job, optimizer=training.sgd)
        for index in range(3):
            loss = run.loss(index % 2) * (torch.nan if (index, dist.get_rank()) == (1, 1) else 1e-3)
            run.accelerator.backward(loss)
            if loss.isfinite():
                run.optimizer.step()
                run.scheduler.step()
            run.optimizer.zero_grad()
        rates = [None, None]
        dist.all_gather_object(rates, run.scheduler.get_last_lr())
        assert rates[0] == rates[1] and run.model.global_steps == 2 and not run.model.optimizer.overflow

    Script(torch_autocast={"enabled": True, "dtype": "float16"}).run(program)


@on_ranks(fresh=True, timeout=60)
def test_a_script_clips_although_the_ranks_cannot_connect():
    with mock.patch.object(network, "connect", return_value=None):
        assert_like_ddp(functools.partial(train, clips))


@on_ranks
def test_a_parameter_outside_the_engine_is_clipped_too():
    def program(job):
        run = Run(job, optimizer=training.sgd)
        outside = torch.nn.Parameter(torch.ones(1, device=training.device()))
        run.backward(1)
        expected = (run.clip(torch.inf) ** 2 + 9).sqrt()
        outside.grad = torch.full_like(outside, 3.0 * dist.get_rank())
        torch.testing.assert_close(run.accelerator.clip_grad_norm_([*run.module.parameters(), outside], 1), expected)
        run.step()
        outside.grad.fill_(3.0)
        run.accelerator.clip_grad_norm_(outside, 0.5)
        torch.testing.assert_close(outside.grad, torch.full_like(outside, 0.5))

    Script().run(program)


@on_ranks(timeout=60)
def test_a_parameter_outside_the_engine_may_have_a_gradient_on_one_rank():
    def program(job):
        run = Run(job, optimizer=training.sgd)
        outside = torch.nn.Parameter(torch.ones(1, device=training.device()))
        run.backward(1)
        expected = (run.clip(torch.inf) ** 2 + 9).sqrt()
        if dist.get_rank() == 0:
            outside.grad = torch.full_like(outside, 3.0)
        torch.testing.assert_close(run.accelerator.clip_grad_norm_([*run.module.parameters(), outside], 1), expected)
        run.step()

    Script().run(program)


@on_ranks(fresh=True)
def test_a_rank_that_clips_alone_stops_the_step():
    def loop(run, index):
        run.backward(index)
        if dist.get_rank() == 0:
            run.clip(0.2)
        run.step()

    with pytest.raises(zero3_ckpt.RankMismatchError, match="clipped"):
        Script().run(functools.partial(train, loop))


# Scripts that were written for DeepSpeed


def never_steps(job):
    run, norms = Run(job), []
    run.optimizer.step()  # This silences the scheduler's warning.
    for index in range(4):
        run.backward(index)
        norms.append(float(run.model.get_global_grad_norm()))
        run.scheduler.step()
        run.optimizer.zero_grad()
        run.model.zero_grad()
    return weights(run.module), norms


def never_steps_with_one_cycle(job):
    run = Run(job)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(run.given, 0.05, total_steps=6)
    for index in range(3):
        run.backward(index)
        scheduler.step()
    return weights(run.module)


def steps_only_without_deepspeed(job):
    run = Run(job)
    for index in range(4):
        run.backward(index)
        if job.is_plain:
            run.optimizer.step()
    return weights(run.module)


def saves_after_one_batch(job):
    run = Run(job)
    run.backward(1)
    run.accelerator.wait_for_everyone()
    return weights(run.module)


def saves_its_engine_after_one_batch(job):
    run = Run(job)
    run.backward(1)
    return run.model._zero3_consolidated_16bit_state_dict()


def clips_only_without_deepspeed(job):
    run = Run(job)
    for index in range(4):
        run.backward(index)
        if run.accelerator.distributed_type != "DEEPSPEED":
            run.clip(1.0)
        run.step()
    return weights(run.module)


def turns_clipping_off_with_zero(job):
    job.config["gradient_clipping"] = 0.0
    run = Run(job)
    run.backward(1)
    run.clip(0.0)
    run.step()
    return weights(run.module)


def runs_the_engine_itself(job):
    run = Run(job, micro_batches=2)
    for index in range(6):
        run.model.backward(run.loss(index))
        run.optimizer.step()
        run.model.step()
        run.optimizer.zero_grad()
    return weights(run.module), run.model.global_steps


def leaves_it_to_the_config(job):
    from accelerate.utils import DummyOptim, DummyScheduler

    job.config["optimizer"] = training.DEEPSPEEDS_ADAMW | {"params": {"lr": 0.02, "eps": 1e-2, "torch_adam": True}}
    job.config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 5}}
    accelerator, module = job.accelerator(), stack()
    dummy = DummyOptim(module.parameters())
    model, optimizer, scheduler = accelerator.prepare(module, dummy, DummyScheduler(dummy))
    for index in range(4):
        accelerator.backward(10 * model(job.batch(index)).sum())
        optimizer.step()
        scheduler.step()
    return weights(module), scheduler.get_last_lr()


FOR_DEEPSPEED = [
    never_steps,
    never_steps_with_one_cycle,
    steps_only_without_deepspeed,
    saves_after_one_batch,
    saves_its_engine_after_one_batch,
    clips_only_without_deepspeed,
    turns_clipping_off_with_zero,
    runs_the_engine_itself,
    leaves_it_to_the_config,
]


@pytest.mark.parametrize("program", FOR_DEEPSPEED)
@on_ranks
def test_a_script_for_deepspeed_matches_stock(program):
    assert_like_stock(program)


@pytest.mark.parametrize("order", ["engine", "engine optimizer", "optimizer engine", "optimizer optimizer"])
@on_ranks
def test_no_step_is_taken_twice(order):
    def loop(run, index):
        run.backward(index)
        for owner in ["optimizer"] if run.job.is_plain else order.split():
            (run.model if owner == "engine" else run.optimizer).step()
        run.optimizer.zero_grad()
        return index + 1 if run.job.is_plain else run.model.global_steps

    assert_like_ddp(functools.partial(train, loop), gradient_clipping=0.0)


@on_ranks
def test_a_step_that_never_comes_is_waited_for_only_so_long():
    def program(job):
        run = Run(job)
        for index in range(7):
            run.backward(index)
            if index == 6:
                assert run.model.global_steps == 3
                run.optimizer.step()

    refusal = pytest.raises(zero3_ckpt.Zero3CkptError, match="Set ZERO3_CKPT_SCRIPT_STEPS=1")
    with mock.patch.object(first_step, "PATIENCE", 4), our_warnings() as messages, refusal:
        Script().run(program)
    assert len(messages) == 1 and "in 4 batches" in messages[0]


@on_ranks
def test_the_variable_says_who_steps():
    def program(job):
        run = Run(job)
        for index in range(7):
            run.backward(index)
        run.optimizer.step()
        return weights(run.module)

    with mock.patch.object(first_step, "PATIENCE", 4), mock.patch.dict(os.environ, ZERO3_CKPT_SCRIPT_STEPS="1"):
        assert_like_ddp(program)
    with mock.patch.dict(os.environ, ZERO3_CKPT_SCRIPT_STEPS="0"):
        assert_like_stock(program)


# Offload


@on_ranks
def test_offload_keeps_an_optimizer_that_is_not_adam():
    assert_like_ddp(functools.partial(train, clips, optimizer=training.sgd), OFFLOAD, zero_force_ds_cpu_optimizer=None)


@pytest.mark.parametrize("is_replaced", [False, *ranks.slow(True)])
@on_ranks
def test_a_schedule_goes_on_after_a_resume(tmp_path, is_replaced):
    """With offload, accelerate puts DeepSpeed's Adam in the place of torch's."""

    def program(job):
        run = Run(job)
        for index in range(5):
            clips(run, index)
            if index == 1:
                run.accelerator.save_state(tmp_path / str(job.is_plain))
                dist.barrier()
            elif index == 2:
                run.accelerator.load_state(tmp_path / str(job.is_plain))
        return weights(run.module)

    assert_like_ddp(program, OFFLOAD, zero_force_ds_cpu_optimizer=is_replaced)


@pytest.mark.slow
@on_ranks
def test_the_given_optimizer_steps_its_stand_in():
    assert_like_ddp(functools.partial(train, steps_the_given_optimizer), OFFLOAD, zero_force_ds_cpu_optimizer=None)


class AdamW(torch.optim.Adam):
    """Like transformers' former class and bitsandbytes' 8-bit one, it is no subclass of torch's AdamW."""

    def step(self, closure=None):
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(1 - self.param_groups[0]["lr"] * self.defaults["weight_decay"])
        with mock.patch.dict(self.param_groups[0], weight_decay=0):
            super().step(closure)


@pytest.mark.slow
@on_ranks
def test_a_stand_in_keeps_weight_decay_decoupled():
    def program(job):
        run = Run(job, optimizer=lambda model: AdamW(model.parameters(), lr=0.01, weight_decay=0.5))
        for index in range(3):
            clips(run, index)
        return weights(run.module)

    assert_like_ddp(program, OFFLOAD, zero_force_ds_cpu_optimizer=None)


@on_ranks
def test_a_rollback_drops_the_batch_that_caused_it(tmp_path):
    def program(job):
        run = Run(job)
        for index in range(4):
            run.backward(index)
            if index == 2:
                run.accelerator.load_state(tmp_path)
                continue
            run.step()
            run.accelerator.save_state(tmp_path)
            dist.barrier()
        return weights(run.module)

    assert_like_stock(program, gradient_clipping=0.0)


@on_ranks
def test_a_script_that_plainly_steps_later_may_save_before_that(tmp_path):
    def program(job):
        run = Run(job)
        for index in range(3):
            run.backward(index)
            if index % 3 == 2:
                run.optimizer.step()
            run.accelerator.save_state(tmp_path)
            dist.barrier()
        assert run.model.global_steps == 1

    Script().run(program)


@on_ranks
def test_a_model_that_waits_in_vain_for_its_first_step_is_not_saved(tmp_path):
    def program(job):
        run = Run(job)
        path = tmp_path / f"script{dist.get_rank()}.py"
        path.write_text("for index in range(3):\n    backward(loss(index))\n    tracker.log_step(index)")
        names = {"backward": run.accelerator.backward, "loss": run.loss, "tracker": mock.Mock()}
        with ThreadPoolExecutor(1) as pool:  # On this thread, the test's own file would count as a part of the script.
            pool.submit(runpy.run_path, str(path), names).result()
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="untrained model"):
            run.accelerator.save_state(tmp_path)

    Script().run(program)


@on_ranks
def test_a_script_that_steps_later_in_another_file_may_save_before_that(tmp_path):
    def program(job):
        run = Run(job)
        path = tmp_path / f"script{dist.get_rank()}.py"
        path.write_text("backward(loss(index))")
        for index in range(3):
            runpy.run_path(str(path), {"backward": run.accelerator.backward, "loss": run.loss, "index": index})
            if index % 3 == 2:
                run.optimizer.step()
            run.accelerator.save_state(tmp_path / "state")
            dist.barrier()
        assert run.model.global_steps == 1

    Script().run(program)


# Preparing


@on_ranks
def test_a_checkpoint_that_has_lost_its_schedule_is_not_loaded_silently(tmp_path):
    def program(job):
        run = Run(job)
        run.accelerator.save_state(tmp_path)
        dist.barrier()
        if dist.get_rank() == 0:
            (tmp_path / "scheduler.bin").unlink()
        dist.barrier()
        with pytest.raises(FileNotFoundError):
            run.accelerator.load_state(tmp_path)

    Script().run(program)


@on_ranks
def test_every_scheduler_is_prepared_and_a_checkpoint_from_stock_still_loads(tmp_path):
    def program(job, saves=False):
        accelerator, module = job.accelerator(), stack()
        given = training.adamw(module)
        first, second, third = (torch.optim.lr_scheduler.ExponentialLR(given, rate) for rate in (0.9, 0.8, 0.7))
        model, optimizer, *schedulers = accelerator.prepare(module, given, first, second)
        schedulers.append(accelerator.prepare(third))
        if saves:
            return accelerator.save_state(tmp_path)
        if not job.is_plain:
            with pytest.warns(zero3_ckpt.Zero3CkptWarning, match="the last 2 of your schedulers"):
                accelerator.load_state(tmp_path)
        for index in range(3):
            accelerator.backward(model(job.batch(index)).sum())
            optimizer.step()
            optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
        return weights(module)

    with training.stock():
        Script().run(functools.partial(program, saves=True))
    dist.barrier()
    assert_like_ddp(program)


@on_ranks
def test_two_optimizers_are_refused():
    def program(job):
        model = stack()
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="has one optimizer"):
            job.accelerator().prepare(model, training.sgd(model[0]), training.adamw(model[1]))

    Script().run(program)


# Other engines and other releases


@on_ranks
def test_stage_2_is_left_alone():
    def program(job):
        run = Run(job)
        run.backward(0)
        return run.model.global_steps

    assert Script(zero={"stage": 2}).run(program) == 1


def train_with_a_changed_accelerate():
    from accelerate.utils import DeepSpeedEngineWrapper

    def backward(self, loss, **kwargs):
        self.engine.backward(loss)
        self.engine.step()

    DeepSpeedEngineWrapper.backward = backward
    libraries._wrappers.close()
    libraries._seen.clear()
    libraries.watch()
    with our_warnings() as messages:
        assert_like_stock(functools.partial(train, skips_batches))
    return messages


def test_a_release_that_looks_different_is_left_alone():
    (message,) = ranks.run(train_with_a_changed_accelerate, fresh=True)[0]
    assert "DeepSpeedEngineWrapper.backward" in message and "clip_grad_norm_" in message


@pytest.mark.parametrize("action", ["validate", "generate"])
@on_ranks(fresh=True, timeout=30)
def test_a_late_rank_is_awaited_for_as_long_as_on_stock(action):
    def program(job):
        model = llama()
        accelerator = job.accelerator()
        engine, optimizer = accelerator.prepare(model, training.sgd(model))
        tokens = torch.arange(4, device=training.device())[None] + dist.get_rank()
        accelerator.backward(engine(tokens, labels=tokens).loss)
        optimizer.step()
        uses_zero3 = mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: config)
        config = mock.Mock(is_zero3=lambda: not job.is_plain)
        with uses_zero3, mock.patch("zero3_ckpt._access.peers._LONGEST_OPTIONAL_WAIT", 0.01), torch.no_grad():
            time.sleep(3 if dist.get_rank() == 0 else 0)
            if action == "generate":
                result = model.generate(tokens, max_new_tokens=2, do_sample=False)
            else:
                result = sum(engine(tokens).logits for _ in range(2))
        return accelerator.gather(result)

    with mock.patch("zero3_ckpt._channel.channel.Channel.fetch", side_effect=AssertionError("A rank went on alone.")):
        assert_like_ddp(program)
