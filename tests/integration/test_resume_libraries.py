"""transformers' Trainer and accelerate resume on another number of ranks, with no setting of ours."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import commands, ranks, resuming, training

pytestmark = pytest.mark.slow

GLOBAL_BATCH = 6
SAVED_STEP = 2
STEPS = 5
TEXT = (
    "A checkpoint holds the weights, the state of the optimizer and the schedule. When a node is lost, the job starts "
    "again on the machines that are left, reads the slices that it needs, and goes on from the step where it stopped. "
)


@pytest.fixture(scope="module")
def distilgpt2():
    """The ranks are offline, so another process fills the cache."""
    source = (
        "import transformers as t; name = 'distilbert/distilgpt2';"
        "t.AutoTokenizer.from_pretrained(name); t.AutoModelForCausalLM.from_pretrained(name)"
    )
    code, output = commands.command(sys.executable, "-c", source, HF_HUB_OFFLINE="0")
    assert code == 0, output
    return "distilbert/distilgpt2"


def train_with_trainer(name, use_lora, folder, checkpoint=None):
    """Returns each step's loss. A resumed Trainer's history starts with the saved steps."""
    import peft
    import transformers

    from tests.support import libraries

    def job(use_lora, arguments):
        arguments = transformers.TrainingArguments(**arguments)  # From here on, models are built sharded.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
        if use_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
        rows = [{"input_ids": tokens[start : start + 8], "labels": tokens[start : start + 8]} for start in range(36)]
        return transformers.Trainer(model, arguments, train_dataset=rows)

    zero = training.stock_defaults() | {"stage3_gather_16bit_weights_on_model_save": True}
    arguments = {
        "deepspeed": training.make_config(zero, train_micro_batch_size_per_gpu="auto"),
        "per_device_train_batch_size": GLOBAL_BATCH // dist.get_world_size(),
        "optim": "adamw_torch",
        "learning_rate": 5e-3 if use_lora else 1e-4,
        "weight_decay": 0.1,
        "lr_scheduler_type": "linear",
        "max_steps": STEPS,
        "logging_steps": 1,
        "output_dir": str(folder),
    }

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == SAVED_STEP

    # Checking every step of a model of this size would take minutes on a CPU.
    unchecked = mock.patch.dict(os.environ, ZERO3_CKPT_SELF_CHECK="0")
    with unchecked, libraries.trainer_for(job, use_lora, **arguments) as trainer:
        trainer.add_callback(SaveOnce())
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.model_wrapped.zero_optimization_stage() == 3
        trainer.model_wrapped.destroy()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
def test_trainer_goes_from_two_ranks_to_three_and_to_one(distilgpt2, use_lora, tmp_path):
    unbroken = ranks.run(train_with_trainer, distilgpt2, use_lora, tmp_path)[0]
    assert len(unbroken) == STEPS
    checkpoint = str(tmp_path / f"checkpoint-{SAVED_STEP}")
    for size in (3, 1):
        resumed = ranks.run(train_with_trainer, distilgpt2, use_lora, tmp_path, checkpoint, size=size)[0]
        print(f"unbroken: {unbroken}\non {size} ranks: {resumed}")
        assert resumed == pytest.approx(unbroken, rel=1e-4)


def train_with_accelerate(folder, resumes):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    config = training.make_config(train_micro_batch_size_per_gpu=GLOBAL_BATCH // dist.get_world_size())
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        step_scheduler_with_optimizer=False,  # Otherwise the schedule takes one step for each rank.
    )
    setup = resuming.Setup(options={"eps": 1e-3})
    try:
        engine, optimizer, scheduler = accelerator.prepare(*setup.build(seed=int(resumes)))
        if resumes:
            accelerator.load_state(folder)
        losses = {}
        for step in range(engine.global_steps, STEPS):
            loss = engine(resuming.batch(step, setup.width).to(accelerator.device))
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            losses[step] = loss.item()
            if step + 1 == SAVED_STEP:
                accelerator.save_state(folder)
        engine.destroy()
        return losses
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def test_accelerate_loads_its_state_on_three_ranks_and_on_one(tmp_path):
    unbroken = ranks.run(train_with_accelerate, str(tmp_path), False)[0]
    expected = {step: unbroken[step] for step in range(SAVED_STEP, STEPS)}
    for size in (3, 1):
        for losses in ranks.run(train_with_accelerate, str(tmp_path), True, size=size):
            torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
