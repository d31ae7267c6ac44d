"""The bytes that `zero3-ckpt report` predicts for a step, against those that are counted below the engine."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import zero3_ckpt
from tests.support import loops, models, ranks
from tests.support.models import Model
from tests.support.training import KEEP_NOTHING, batch, engine_for, one_backward, stock, without_lasting_hpz
from zero3_ckpt.diagnostics._fit.traffic import Traffic, predict_traffic

BLOCK = 544  # The elements in one of the model's blocks.
RANKS_PER_NODE = 4
HPZ = {"zero_hpz_partition_size": RANKS_PER_NODE}


class Sent(TorchDispatchMode):
    """Counts what this rank sends in all-gathers and reduce-scatters of weights and gradients."""

    def __init__(self):
        super().__init__()
        self.total = 0
        self.between_nodes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d" and ("allgather" in operator.__name__ or "reduce_scatter" in operator.__name__):
            sides = [torch.utils._pytree.tree_leaves(side) for side in args[:2]]
            shard, whole = sorted(sum(tensor.nbytes for tensor in side) for side in sides)
            self.total += whole - shard
            group_size = whole // shard
            if group_size != RANKS_PER_NODE:
                # A ring over all ranks leaves the node once. Under hpZ, each of the node's ranks has a ring that does.
                self.between_nodes += (whole - shard) * (dist.get_world_size() // group_size)
        return operator(*args, **(kwargs or {}))


def limits(live, reuse=None, prefetch=1, threshold=0, bucket=200):
    return {
        "stage3_max_live_parameters": live,
        "stage3_max_reuse_distance": live if reuse is None else reuse,
        "stage3_prefetch_bucket_size": prefetch,
        "stage3_param_persistence_threshold": threshold,
        "reduce_bucket_size": bucket,
    }


SETTINGS = [
    limits(5 * BLOCK),
    limits(5 * BLOCK, reuse=0, threshold=16),
    limits(0, prefetch=0),
    limits(10**9, bucket=10**6),
    limits(4 * BLOCK, threshold=16) | HPZ,
]


def generating(model, backward, a, b):
    with torch.no_grad():
        for _ in range(12):
            model(a, b)
    loops.once(model, backward, a, b)


def two_blocks_in_a_checkpoint(model, a, b):
    x = model.stem(a)
    for first, second in zip(model.blocks[::2], model.blocks[1::2], strict=True):
        x = model.region(lambda x, first=first, second=second: second(first(x)), x)
    return x.pow(2).mean()


def stack(wiring, **options):
    return lambda: Model(wiring, depth=8, **options)


def llama_with_lora():
    """Its head shares the embedding's weight."""
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 6, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["q_proj", "v_proj"]), model).train()


def on_tokens(model, backward, a, b):
    tokens = torch.ones(1, 4, dtype=torch.long, device=a.device)
    backward(model(input_ids=tokens, labels=tokens).loss)


JOBS = {  # Each has a model, a loop and the number of micro-batches.
    "once": (stack(models.single), one_backward, 1),
    "lora in micro-batches": (stack(models.single, mode="nonreentrant", frozen=True), one_backward, 2),
    "twice, reentrant": (stack(models.siamese, mode="reentrant"), one_backward, 1),
    "alternating": (stack(models.alternating, mode="nonreentrant"), one_backward, 1),
    "dead branch": (stack(models.dead_branch), one_backward, 1),
    "large checkpoints": (stack(two_blocks_in_a_checkpoint, mode="nonreentrant"), one_backward, 1),
    "reference": (stack(models.features, frozen=True), loops.reference_first, 2),
    "generation": (stack(models.features), generating, 1),
    "llama": (llama_with_lora, on_tokens, 2),
}


def predicted_and_counted(job, watches_stock, all_settings):
    build, loop, micro_batches = JOBS[job]

    def start(zero):
        return engine_for(build(), zero, gradient_accumulation_steps=micro_batches)

    def step(engine):
        for micro_batch in range(micro_batches):
            loop(engine, engine.backward, *batch(micro_batch))
            engine.step()

    watching = stock() if watches_stock else contextlib.nullcontext()
    with watching, start(KEEP_NOTHING) as engine, zero3_ckpt.watch(engine) as report:
        step(engine)
    size = dist.get_world_size()
    predicted = [predict_traffic(report, settings, size, RANKS_PER_NODE) for settings in all_settings]
    counted = []
    for settings in all_settings:
        with without_lasting_hpz(), start(settings) as engine:
            step(engine)
            step(engine)
            with Sent() as sent:
                step(engine)
        counted.append(Traffic(sent.between_nodes, sent.total))
    return predicted, counted


USUAL = [("lora in micro-batches", True), ("twice, reentrant", False)]


@pytest.mark.parametrize(
    ("job", "watches_stock"),
    [*USUAL, *ranks.slow(*(case for case in itertools.product(JOBS, [False, True]) if case not in USUAL))],
)
def test_a_step_sends_the_bytes_that_were_predicted(job, watches_stock):
    predicted, counted = ranks.run(predicted_and_counted, job, watches_stock, SETTINGS, size=ranks.SIMULATED)[0]
    assert predicted == counted and min(counted).between_nodes > 0
