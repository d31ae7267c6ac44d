"""Real libraries on two ranks. The default run takes a spread of the jobs, and --all takes every one."""

import itertools
import json
import types

import pytest
import torch

import zero3_ckpt
from tests.support import commands, jobs, models, training
from tests.support.models import MODES
from tests.support.ranks import gpu_count, on_ranks, slow

MOST_GATHERED = 0.2
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TRAINERS = ["dpo", "ranking", "cached_ranking", "gpt2", "t5", "mixture_of_experts", "frozen_vision_tower"]
SPREAD = {"dpo-lora-reentrant", "gpt2-full-nonreentrant"}


def combinations(names):
    for job in itertools.product(names, ["full", "lora"], MODES):
        yield pytest.param(*job, id="-".join(job), marks=[] if "-".join(job) in SPREAD else [pytest.mark.slow])


def assert_right_and_frugal(label, error, share):
    print(f"{label}: error {error:.0e}, {share:.0%} gathered")
    assert error <= training.TOLERANCE, error
    assert 0 < share <= MOST_GATHERED, share


@pytest.mark.parametrize(("job", "tuning", "mode"), list(combinations(TRAINERS)))
@on_ranks
def test_trainers(job, tuning, mode):
    from tests.support import libraries

    results = libraries.train_with_trainer(getattr(libraries, job), tuning == "lora", mode)
    assert_right_and_frugal(f"{job} {tuning} {mode}", *results)


@pytest.mark.parametrize(("job", "tuning", "mode"), list(combinations(["wan", "flux", "sd3"])))
@on_ranks
def test_diffusers(job, tuning, mode):
    from tests.support import diffusion

    model = diffusion.Denoiser(getattr(diffusion, job), tuning == "lora", mode)
    elements = sum(p.numel() for p in model.parameters())
    outcome = training.train(model, zero={"reduce_bucket_size": 20_000})
    assert_right_and_frugal(f"{job} {tuning} {mode}", outcome.error, outcome.peak / elements)


@pytest.mark.parametrize(("tuning", "mode"), slow(*itertools.product(["full", "lora"], ["off", "nonreentrant"])))
@on_ranks
def test_a_unet_is_gathered_by_layer_and_not_by_stage(tuning, mode):
    from tests.support import diffusion

    model = diffusion.Denoiser(diffusion.unet, tuning == "lora", mode)
    bound = models.size(model.transformer.up_blocks[1])
    outcome = training.train(model, zero={"reduce_bucket_size": 20_000, "stage3_prefetch_bucket_size": 1000})
    outcome.assert_flat(bound)


@pytest.mark.parametrize("depth", [4, *slow(8)])
@on_ranks
def test_an_encoder_and_a_decoder_with_a_large_vocabulary_are_gathered_by_layer(depth):
    import transformers

    def loop(model, backward, a, b):
        tokens = (100 * a.abs()).long()
        backward(model(tokens, labels=tokens).loss)

    torch.manual_seed(0)
    sizes = {"vocab_size": 4000, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": depth}
    model = transformers.MT5ForConditionalGeneration(transformers.MT5Config(**sizes, num_decoder_layers=depth))
    bound = models.size(model.shared) + 2 * models.size(model.decoder.block[0])
    training.train(model.eval(), loop, zero={"stage3_prefetch_bucket_size": 1000}).assert_flat(bound)


@pytest.mark.slow
@pytest.mark.parametrize("gather", [True, False], ids=["hooks_removed", "hooks_kept"])
@on_ranks
def test_generation_between_steps(gather):
    import transformers
    from trl.models.utils import unwrap_model_for_generation

    from tests.support import libraries

    generated = []

    class Generate(transformers.TrainerCallback):
        def __init__(self, trainer):
            self.trainer = trainer

        def on_step_end(self, *args, **kwargs):
            engine, accelerator = self.trainer.model_wrapped, self.trainer.accelerator
            with unwrap_model_for_generation(engine, accelerator, gather_deepspeed3_params=gather) as model:
                prompt = torch.tensor([[4, 5]], device=training.device())
                generated.append(model.generate(input_ids=prompt, min_new_tokens=2, max_new_tokens=2).shape)

    assert_right_and_frugal("generation", *libraries.train_with_trainer(libraries.dpo, True, "off", Generate))
    assert generated == [(1, 4)] * libraries.STEPS


@on_ranks
def test_the_overflow_debugger_sees_what_it_sees_on_stock():
    from transformers.debug_utils import DebugUnderflowOverflow

    from tests.support.models import Model

    def frames():
        model = Model()
        debugger = DebugUnderflowOverflow(model, max_frames_to_save=1000)
        with training.engine_for(model) as engine:
            training.take_steps(engine)
        return list(debugger.frames)

    with training.stock():
        expected = frames()
    assert len(expected) > 10
    assert frames() == expected


@pytest.mark.parametrize(("tuning", "checkpointing"), [("lora", True), *slow(("full", True), ("lora", False))])
@on_ranks
def test_diffsynths_wan_animate_2(tuning, checkpointing):
    import peft

    from benchmarks.wan import WanAnimate2
    from tests.support import libraries

    torch.manual_seed(0)
    sizes = {"dim": 24, "ffn_dim": 48, "num_heads": 2, "freq_dim": 8, "text_dim": 8, "use_img_emb": False}
    model = WanAnimate2(checkpointing, num_layers=4, **sizes)
    if tuning == "lora":
        peft.inject_adapter_in_model(libraries.lora("q", "v"), model)
    outcome = training.train(
        model, steps=2, zero={"reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 24}
    )
    outcome.assert_flat(models.size(model.dit.blocks[0]))


@pytest.mark.parametrize("mode", slow(*MODES))
@on_ranks
def test_qlora(mode):
    from tests.support import libraries

    def loop(model, backward, a, b):
        embeddings = (x.repeat(1, 1, libraries.WIDTH // 4).requires_grad_() for x in (a, b))
        chosen, rejected = (model(inputs_embeds=x).logits for x in embeddings)
        backward((chosen - rejected).pow(2).mean())

    model = libraries.quantized_llama_with_lora()
    if mode != "off":
        model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    elements = models.size(model)
    outcome = training.train(model, loop)
    assert_right_and_frugal(f"QLoRA {mode}", outcome.error, outcome.peak / elements)


@pytest.mark.parametrize(
    ("precision", "mode"), [("bf16", "reentrant"), *slow(("bf16", "off"), ("fp16", "nonreentrant"))]
)
@on_ranks(on_second_device=not gpu_count())
def test_qlora_with_16_bit_storage(precision, mode):
    """Some packed words read as NaN, and CUDA's fused copy turns all of those into one pattern."""
    from tests.support import libraries

    dtype = HALF_TYPES[precision]

    def program(job):
        model = libraries.quantized_llama_with_lora(dtype, layers=2).to(dtype)
        assert any(parameter.isnan().any() for parameter in model.parameters()), "no word reads as NaN"
        if mode != "off":
            model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
        # At a rate of zero, the rounding of updates cannot differ, and so the results have to be the same to the bit.
        engine = job.engine(model, lambda model: torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0))
        found = {}
        for step in range(2):
            embeddings = job.batch(step, 3, 4, libraries.WIDTH).to(dtype).requires_grad_()
            logits = engine(inputs_embeds=embeddings).logits
            engine.backward(logits.float().pow(2).mean())
            engine.step()
            found[step] = {"logits": logits.detach(), "gradient": embeddings.grad}
        return found

    options = {"enabled": True, "loss_scale": 1} if precision == "fp16" else {"enabled": True}
    # For every layer, bitsandbytes would try in vain to compile a kernel for the second device.
    with torch.compiler.set_stance("force_eager"):
        jobs.assert_like_plain(program, jobs.PREFETCH, tolerance=0, **{precision: options})


class Packed(torch.nn.Module):
    """Holds every 16-bit pattern as a float, as bitsandbytes does, and returns the bits that it reads."""

    def __init__(self, dtype):
        super().__init__()
        halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).chunk(2)
        self.first, self.second = (torch.nn.Parameter(half.clone(), requires_grad=False) for half in halves)

    def forward(self):
        return torch.cat([self.first.view(torch.int16), self.second.view(torch.int16)])


@pytest.mark.parametrize("access", ["forward", "GatheredParameters", "whole_weights"])
@pytest.mark.parametrize("precision", list(HALF_TYPES))
@on_ranks
def test_packed_weights_keep_every_bit(precision, access):
    def program(job):
        model = Packed(HALF_TYPES[precision])
        expected = model().to(training.device())
        engine = job.engine(model)
        if access != "forward":
            gathered = job.gathered(model.parameters(), modifier_rank=0)
            with zero3_ckpt.whole_weights() if access == "whole_weights" else gathered:
                first, second = model.first.clone(), model.second.clone()
                model.first.copy_(second)
                model.second.copy_(first)
            expected = expected.roll(2**15)
        assert torch.equal(engine(), expected), f"{(engine() != expected).sum()} words have changed"

    jobs.Job(zero=jobs.PREFETCH, **{precision: {"enabled": True}}).run(program)


@on_ranks
@training.uneven_ranks()
def test_llava_on_mixed_batches_with_generation_of_unequal_lengths():
    from examples.mixed_batches import make_batch, small_llava

    def loop(model, backward, a, b):
        bare, rank = getattr(model, "module", model), training.own_rank()
        inputs = make_batch((bare.step + rank) % 2 == 0 and bare.step != 2, a.device)
        length = 1 + 2 * rank
        generated = bare.generate(input_ids=inputs["input_ids"][:1, 1:], min_new_tokens=length, max_new_tokens=length)
        if model is not bare:
            torch.distributed.barrier()
        backward(model(**inputs).loss * (1 + generated.sum() / 100))

    torch.manual_seed(0)
    model = small_llava()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # A key's bias gets only rounding noise, which cannot be judged against zero.
            parameter.data.normal_(std=0.1)
    training.train(model, loop, zero={"stage3_prefetch_bucket_size": 1000, "reduce_bucket_size": 20_000}).assert_right()


def auto_config(name):
    config = json.loads((commands.ROOT / f"ds_configs/auto/{name}.json").read_text())
    return {**config, "zero_allow_untested_optimizer": True}


@pytest.mark.parametrize("name", ["zero3", *slow("zero3_cpu_offload")])
@on_ranks
def test_auto_configs_and_the_callback_under_trainer(name):
    import transformers

    from tests.support import libraries

    logged = []

    class Logger(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            logged.append(dict(logs))

    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    with libraries.trainer_for(
        libraries.gpt2, False, deepspeed=auto_config(name), logging_steps=1, **options
    ) as trainer:
        trainer.add_callback(Logger())
        trainer.add_callback(zero3_ckpt.PeakCallback(trainer, steps=1))
        trainer.train()
        engine = trainer.model_wrapped
        assert (engine.train_batch_size(), engine.gradient_clipping(), engine.global_steps) == (
            12,
            0.5,
            libraries.STEPS,
        )
        engine.destroy()
    assert [entry["zero3/backward_peak_bytes"] > 0 for entry in logged if "loss" in entry] == [True] * libraries.STEPS


@on_ranks
def test_the_callback_on_an_engine_without_an_optimizer():
    def program(job):
        engine = job.engine(jobs.stack().requires_grad_(False))
        trainer = types.SimpleNamespace(model_wrapped=engine, log=lambda logs: logs)
        callback = zero3_ckpt.PeakCallback(trainer)
        callback.on_train_begin()
        engine(job.batch(0))
        assert trainer.log({"loss": 1.0})["zero3/forward_peak_bytes"] > 0
        callback.on_train_end()

    jobs.Job().run(program)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["grpo", "kto"])
@on_ranks
def test_trl_trainers_with_evaluation_match_stock(job):
    from tests.support import libraries

    def weights():
        config = training.make_config({"stage3_prefetch_bucket_size": 1000}, train_micro_batch_size_per_gpu="auto")
        options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "max_steps": 4}
        with libraries.trainer_for(getattr(libraries, job), True, deepspeed=config, **options) as trainer:
            start = training.trainable(trainer.model)
            trainer.train()
            assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
            found = training.weights_of(trainer.model_wrapped.module)
            trainer.model_wrapped.destroy()
        return start, found

    with training.stock():
        start, expected = weights()
    assert training.distance(expected, start, start) > 100 * training.TOLERANCE, "too little moved to compare"
    assert training.distance(expected, weights()[1], start) <= training.TOLERANCE
