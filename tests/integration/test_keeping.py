"""What stays gathered within the limits, and that it never goes stale."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.jobs import PREFETCH, WIDTH, Job, assert_like_plain, stack, weights
from tests.support.models import checkpointed
from tests.support.ranks import on_ranks, spread
from tests.support.training import Meter, gathered, observe

DEPTH, BLOCK = 8, WIDTH * WIDTH + WIDTH
LIMITS = {"fits": DEPTH * BLOCK, "half_fits": 5 * BLOCK}


def limited(limit):
    return {**PREFETCH, "stage3_max_live_parameters": limit, "stage3_max_reuse_distance": limit}


@torch.no_grad()
def generate(job, engine, tokens=5):
    x = job.batch(0)
    for _ in range(tokens):
        x = engine(x)
    return x


@on_ranks
def test_a_model_that_fits_is_gathered_once_between_steps():
    def program(job):
        engine = job.engine(stack(DEPTH), micro_batches=2)
        meter = Meter(engine.module)
        job.train(engine, 6, lambda step: (engine(job.batch(step)) - generate(job, engine)).pow(2).mean())
        assert meter.traffic == 3 * DEPTH * BLOCK

    Job(False, limited(LIMITS["fits"])).run(program)


def with_frozen_blocks():
    """Only the first block is trained, so backward passes through all."""
    model = stack(DEPTH).requires_grad_(False)
    model[0].requires_grad_(True)
    return model


@pytest.mark.parametrize(("is_frozen", "blocks"), [(False, 8 + 3 * 3), (True, 1 + 4 * 3)])
@on_ranks
def test_a_model_that_does_not_fit_keeps_what_it_can_at_each_turn(is_frozen, blocks):
    """Five of eight blocks fit. Without the cache, a step of two micro-batches would gather 32."""

    def program(job):
        engine = job.engine(with_frozen_blocks() if is_frozen else stack(DEPTH), micro_batches=2)
        job.train(engine, 4)
        if not job.is_plain:
            meter = Meter(engine.module)
        job.train(engine, 2)
        if not job.is_plain:
            assert meter.traffic <= (blocks + is_frozen) * BLOCK
            assert max(meter.peak, meter.forward_peak) <= LIMITS["half_fits"]
        return weights(engine)

    assert_like_plain(program, limited(LIMITS["half_fits"]))


@pytest.mark.parametrize("limit", LIMITS)
@on_ranks
def test_a_frozen_weight_that_is_kept_over_the_step_follows_a_write_to_its_shard(limit):
    def program(job):
        engine = job.engine(with_frozen_blocks())
        for _ in range(4):
            job.train(engine, 1)
            for parameter in engine.module[1:].parameters():
                getattr(parameter, "ds_tensor", parameter).data.mul_(0.9)
        assert job.is_plain or gathered(engine.module.parameters()) >= 2 * BLOCK
        return weights(engine)

    assert_like_plain(program, limited(LIMITS[limit]))


@on_ranks
def test_one_rank_alone_may_empty_the_cache_between_steps():
    def program(job):
        engine = job.engine(with_frozen_blocks())
        for _ in range(4):
            job.train(engine, 1)
            if not job.is_plain and dist.get_rank() == 0:
                engine.empty_partition_cache()
        return weights(engine)

    assert_like_plain(program, limited(LIMITS["half_fits"]))


@on_ranks
def test_a_reference_model_keeps_what_its_own_limits_allow():
    def program(job):
        policy, reference = job.engine(stack(2)), job.engine(stack(DEPTH).requires_grad_(False))
        meter = Meter(reference.module)
        for _ in range(3):
            meter.traffic = 0
            job.train(policy, 1, lambda step: (policy(job.batch(step)) - reference(job.batch(step))).pow(2).mean())
        assert meter.traffic <= (DEPTH - 3) * BLOCK and meter.forward_peak <= LIMITS["half_fits"]

    Job(False, limited(LIMITS["half_fits"])).run(program)


@pytest.mark.parametrize("direct", [False, True])
@on_ranks
def test_a_model_that_fits_is_released_by_the_last_backward_of_a_step(direct):
    def program(job):
        engine, left = job.engine(stack(DEPTH), micro_batches=2), []
        job.train(engine, 2)
        for step in range(4):
            loss = engine(job.batch(step)).sum()
            loss.backward() if direct else engine.backward(loss)
            left.append(gathered(engine.module.parameters()))
            engine.step()
        assert left == [DEPTH * BLOCK, 0] * 2

    Job(False, limited(LIMITS["fits"])).run(program)


@on_ranks
def test_it_stays_if_the_loop_is_known_to_call_it_between_backward_and_step():
    def program(job):
        engine = job.engine(stack(DEPTH))
        meter = Meter(engine.module)
        for step in range(3):
            meter.traffic = 0
            engine.backward(engine(job.batch(step)).sum())
            generate(job, engine)
            engine.step()
        assert meter.traffic == DEPTH * BLOCK

    Job(False, limited(LIMITS["fits"])).run(program)


@on_ranks
def test_generation_keeps_what_the_limits_allow_and_training_stays_within_them():
    def program(job):
        engine = job.engine(stack(DEPTH))
        meter = Meter(engine.module)
        for _ in range(2):
            generate(job, engine)
            meter.traffic = 0
            generate(job, engine, 10)
            assert meter.traffic <= 10 * (DEPTH - 3) * BLOCK  # The others need room for two blocks.
            loss = engine(job.batch(0)).sum()
            engine.backward(loss)
            engine.step()
        assert max(meter.peak, meter.forward_peak) <= LIMITS["half_fits"]

    Job(False, limited(LIMITS["half_fits"])).run(program)


@on_ranks
def test_generation_keeps_a_tied_embedding_that_fits():
    def program(job):
        engine = job.engine(ReadsItsEmbedding("each_time", 5 * WIDTH))
        meter = Meter(engine.module)
        with torch.no_grad():
            for _ in range(6):
                meter.traffic = 0
                engine(job.batch(0, 1, 5 * WIDTH))
        assert meter.traffic <= DEPTH * BLOCK and meter.forward_peak <= 8 * BLOCK

    Job(False, limited(8 * BLOCK)).run(program)


@on_ranks
def test_a_block_that_repeats_is_gathered_and_reduced_once():
    def program(job):
        first, shared, last = stack(3)
        engine = job.engine(nn.Sequential(first, *[shared] * 8, last))
        job.train(engine, 2)
        meter, reduced = Meter(engine.module), []
        observe(engine.module, "reduce", reduced.extend)
        job.train(engine, 1)
        assert meter.traffic <= 2 * 3 * BLOCK and sum(parameter.ds_numel for parameter in reduced) == 3 * BLOCK

    Job(False, {**PREFETCH, "reduce_bucket_size": 10}).run(program)


def step(job, engine, folder):
    job.train(engine, 1)


def load(job, engine, folder):
    if job.is_plain:
        return
    engine.save_checkpoint(folder)
    job.train(engine, 2)
    generate(job, engine)
    engine.load_checkpoint(folder)


def edit(job, engine, folder):
    with job.gathered(engine.module.parameters(), modifier_rank=0), torch.no_grad():
        for parameter in engine.module.parameters():
            parameter.mul_(1.5)


def merge(job, engine, folder):
    for layer in engine.module.modules():
        if hasattr(layer, "merge"):
            with job.gathered(layer.parameters(), modifier_rank=0):
                layer.merge()


def empty_the_cache(job, engine, folder):
    if not job.is_plain:
        engine.empty_partition_cache()
        assert gathered(engine.module.parameters()) == 0


@pytest.mark.parametrize(("change", "limit"), spread([step, load, edit, merge, empty_the_cache], LIMITS))
@on_ranks
def test_what_is_kept_follows_a_change(change, limit, tmp_path):
    def program(job):
        model = stack(DEPTH - (change is merge) * 3)
        if change is merge:
            import peft

            peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=r"\d\.0", init_lora_weights=False), model)
        engine = job.engine(model)
        job.train(engine, 1)
        before = generate(job, engine)
        assert job.is_plain or gathered(model.parameters()) >= BLOCK
        change(job, engine, tmp_path)
        return {"before": before, "after": generate(job, engine), **weights(engine)}

    assert_like_plain(program, limited(LIMITS[limit]))


class ReadsItsEmbedding(nn.Module):
    def __init__(self, way, inputs=WIDTH):
        super().__init__()
        self.way, self.embedding, self.blocks, self.kept = way, nn.Linear(inputs, WIDTH), stack(DEPTH), []

    def forward(self, x):
        x = self.embedding(x)
        for block in list(self.blocks)[:-1]:
            x = block(x)
        if self.way.endswith("reentrant"):
            return checkpointed(self.way, lambda x: self.blocks[-1](x) @ self.embedding.weight, x)
        if self.way == "each_time" or not self.kept:
            self.kept[:] = [self.embedding.weight]
        return x @ self.kept[0]


@pytest.mark.parametrize("way", ["each_time", "once", "reentrant", "nonreentrant"])
@on_ranks
def test_a_weight_that_the_root_reads_last_is_not_held_through_the_blocks(way):
    def program(job):
        model, seen = ReadsItsEmbedding(way), []
        engine, table = job.engine(model), model.embedding.weight

        def look(module, inputs, output):
            seen.append(job.is_plain or gathered([table]))
            output.register_hook(lambda _: seen.append(job.is_plain or gathered([table])))

        model.blocks[3].register_forward_hook(look)
        job.train(engine)
        assert job.is_plain or seen == [0] * 6, seen
        return weights(engine)

    assert_like_plain(program, PREFETCH)


@pytest.mark.slow
@on_ranks
def test_dpo_does_not_hold_a_tied_embedding_through_its_blocks():
    from tests.support import libraries
    from tests.support.training import is_gathered, make_config

    def tied_dpo(use_lora, arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(libraries.DECODER, "tie_word_embeddings", True)
            return libraries.dpo(use_lora, arguments)

    config, seen = make_config(PREFETCH, train_micro_batch_size_per_gpu="auto"), []
    with libraries.trainer_for(tied_dpo, True, deepspeed=config) as trainer:
        table = trainer.model.get_input_embeddings().weight
        assert table is trainer.model.get_output_embeddings().weight

        def look(module, inputs, output):
            seen.append(is_gathered(table))
            if output.requires_grad:
                output.register_hook(lambda _: seen.append(is_gathered(table)))

        trainer.model.get_decoder().layers[4].mlp.register_forward_hook(look)
        trainer.train()
        trainer.model_wrapped.destroy()
    assert len(seen) == 3 * libraries.STEPS and not any(seen), seen
