"""Real libraries on two ranks. The default run takes a spread of the jobs, and --all takes every one."""

import itertools

import pytest
import torch

from tests.support import training
from tests.support.models import MODES
from tests.support.ranks import on_ranks

MOST_GATHERED = 0.2
TRAINERS = ["dpo", "ranking", "cached_ranking", "gpt2", "t5", "mixture_of_experts", "frozen_vision_tower"]
SPREAD = {
    "dpo-lora-reentrant", "ranking-full-reentrant", "cached_ranking-lora-nonreentrant", "gpt2-full-nonreentrant",
    "mixture_of_experts-full-off", "frozen_vision_tower-lora-nonreentrant", "wan-lora-reentrant",
}  # fmt: skip


def jobs(names):
    for job in itertools.product(names, ["full", "lora"], MODES):
        yield pytest.param(*job, id="-".join(job), marks=[] if "-".join(job) in SPREAD else [pytest.mark.slow])


def assert_right_and_frugal(label, error, share):
    print(f"{label}: error {error:.0e}, {share:.0%} gathered")
    assert error <= training.TOLERANCE, error
    assert 0 < share <= MOST_GATHERED, share


@pytest.mark.parametrize(("job", "tuning", "mode"), list(jobs(TRAINERS)))
@on_ranks
def test_trainers(job, tuning, mode):
    from tests.support import libraries

    results = libraries.train_with_trainer(getattr(libraries, job), tuning == "lora", mode)
    assert_right_and_frugal(f"{job} {tuning} {mode}", *results)


@pytest.mark.parametrize(("job", "tuning", "mode"), list(jobs(["wan", "flux", "sd3"])))
@on_ranks
def test_diffusers(job, tuning, mode):
    from tests.support import diffusion

    model = diffusion.Denoiser(getattr(diffusion, job), tuning == "lora", mode)
    elements = sum(p.numel() for p in model.parameters())
    outcome = training.train(model, zero={"reduce_bucket_size": 20_000})
    assert_right_and_frugal(f"{job} {tuning} {mode}", outcome.error, outcome.peak / elements)


@pytest.mark.parametrize(
    "gather", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["hooks_removed", "hooks_kept"]
)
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
