"""transformers' Trainer does what it does under DDP. The first test needs no library but that and accelerate."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zero3_ckpt
from tests.support import ranks, training
from tests.support.frameworks import Script, assert_like_ddp, assert_like_stock, fresh_state, llama
from tests.support.jobs import SETTINGS, weights
from tests.support.ranks import on_ranks


@fresh_state()
def train(folder, is_sharded, checkpoint=None):
    """Returns each step's loss. All samples are alike, so the course does not depend on the ranks."""
    import transformers

    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        deepspeed=training.make_config(zero, train_micro_batch_size_per_gpu="auto") if is_sharded else None,
        use_cpu=training.device().type == "cpu",
        ddp_backend=dist.get_backend(),
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0.0,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "model")
    rows = [{"input_ids": [1, 2, 3, 5], "labels": [1, 2, 3, 5]}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    if is_sharded:
        assert hasattr(trainer.model_wrapped, "_zero3_ckpt")
        trainer.model_wrapped.destroy()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def save_a_model(folder):
    if dist.get_rank() == 0:
        llama().save_pretrained(folder)
    dist.barrier()


def test_trainer_trains_saves_and_resumes(tmp_path):
    ranks.run(save_a_model, tmp_path / "model")
    on_ddp = ranks.run(train, tmp_path / "ddp", is_sharded=False)[0]
    unbroken = ranks.run(train, tmp_path / "zero", is_sharded=True)[0]
    resumed = ranks.run(train, tmp_path / "zero", is_sharded=True, checkpoint=str(tmp_path / "zero/checkpoint-2"))[0]
    assert len(on_ddp) == 4 and on_ddp[-1] < on_ddp[0]
    torch.testing.assert_close([unbroken, resumed], [on_ddp, on_ddp], rtol=1e-4, atol=0)


ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-2}
IN_THE_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"},
    },
}
WARM = {**ADAMW, "warmup_steps": 2, "max_steps": 4}


def results(trainer):
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return weights(trainer.model), [[float(entry[key]) for key in ("grad_norm", "learning_rate")] for entry in logs]


@pytest.mark.parametrize("setting", ["lean", "offload"])
@on_ranks
def test_clipping_callbacks_and_a_short_last_batch_match_ddp(tmp_path, setting):
    from transformers import TrainerCallback

    class Mask(TrainerCallback):
        def on_pre_optimizer_step(self, arguments, state, control, model, **_):
            if state.global_step % 2:
                model.lm_head.weight.grad[:20] = 0

    def program(job):
        settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "max_steps": 4}
        trainer = job.trainer(tmp_path, llama(), settings, callbacks=[Mask()])
        trainer.train()
        return results(trainer)

    assert_like_ddp(program, SETTINGS[setting])


@pytest.mark.parametrize("has_scheduler", [False, True])
@on_ranks
def test_a_given_optimizer_is_kept_through_two_runs(tmp_path, has_scheduler):
    def program(job):
        model = llama()
        groups = [{"params": model.model.parameters()}, {"params": model.lm_head.parameters(), "lr": 0.8}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) if has_scheduler else None
        trainer = job.trainer(tmp_path, model, optimizers=(optimizer, scheduler))
        trainer.train()
        first = results(trainer)
        trainer.evaluate()
        trainer.train()
        return first, results(trainer)

    assert_like_ddp(program)


@on_ranks
def test_a_second_run_may_bring_a_new_optimizer(tmp_path):
    def program(job):
        trainer = job.trainer(tmp_path, llama(), {**ADAMW, "max_grad_norm": 0.1})
        trainer.train()
        trainer.optimizer = torch.optim.SGD(trainer.model.lm_head.parameters(), lr=0.3)
        trainer.model.model.requires_grad_(job.is_plain)  # DDP cannot freeze a layer that it has wrapped.
        trainer.args.max_grad_norm = 0.0
        trainer.train()
        return weights(trainer.model)

    assert_like_ddp(program)


@pytest.mark.parametrize("config", [{}, IN_THE_CONFIG], ids=["arguments", "config"])
@on_ranks
def test_an_evaluation_first_changes_nothing(tmp_path, config):
    """The reference does not evaluate, since after that accelerate 1.16 would not wrap the model in DDP."""

    def program(job):
        trainer = job.trainer(tmp_path, llama(), WARM)
        if zero3_ckpt.is_installed():
            assert trainer.evaluate()["eval_loss"] > 0
        trainer.train()
        return weights(trainer.model)

    assert_like_stock(program, **config)


@on_ranks
def test_the_configs_optimizer_wins_and_starts_anew_in_a_second_run(tmp_path):
    def program(job):
        model = llama()
        trainer = job.trainer(tmp_path, model, WARM, optimizers=(training.sgd(model), None))
        trainer.train()
        if not zero3_ckpt.is_installed():
            trainer.accelerator.free_memory()
            trainer = job.trainer(tmp_path, model, WARM)
        trainer.train()
        return weights(model)

    assert_like_stock(program, **IN_THE_CONFIG)


@on_ranks
def test_a_given_optimizer_is_not_lost_to_the_configs_scheduler(tmp_path):
    def program(job):
        model = llama()
        trainer = job.trainer(tmp_path, model, WARM, optimizers=(training.sgd(model), None))
        trainer.train()
        with pytest.raises(zero3_ckpt.Zero3CkptError, match=r"Set trainer\.optimizer to a new one"):
            trainer.train()
        trainer.optimizer = training.sgd(model)
        trainer.train()
        assert trainer.deepspeed.global_steps == 4 and type(trainer.deepspeed.basic_optimizer) is torch.optim.SGD

    Script(scheduler=IN_THE_CONFIG["scheduler"]).run(program)


@on_ranks
def test_a_subclass_may_keep_the_engine_of_an_evaluation(tmp_path):
    import transformers

    class Keeping(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(vars(self).setdefault("kept", model), *args, **kwargs)

    def program(job):
        trainer = job.trainer(tmp_path, llama(), kind=Keeping)
        if not job.is_plain:
            trainer.evaluate()
        trainer.train()
        return weights(trainer.model)

    assert_like_ddp(program)


@on_ranks
def test_a_subclass_that_always_makes_an_optimizer_keeps_its_schedule(tmp_path):
    import transformers

    class Making(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = training.sgd(self.model)

    def program(job):
        trainer = job.trainer(tmp_path, llama(), kind=Making)
        trainer.train()
        return weights(trainer.model)

    assert_like_ddp(program)


@on_ranks
def test_an_interrupted_run_leaves_no_gradients_to_the_next(tmp_path):
    import transformers

    def program(job):
        interruption = transformers.TrainerCallback()
        interruption.on_substep_end = mock.Mock(side_effect=[InterruptedError, *[None] * 9])
        trainer = job.trainer(tmp_path, llama(), {"gradient_accumulation_steps": 3}, callbacks=[interruption])
        with pytest.raises(InterruptedError):
            trainer.train()
        trainer.train()
        return weights(trainer.model)

    assert_like_ddp(program)


@on_ranks
def test_an_optimizer_that_cannot_be_used_is_refused(tmp_path):
    def program(job):
        first = job.trainer(tmp_path, llama())
        first.train()
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="belongs to an earlier engine"):
            job.trainer(tmp_path, first.model, optimizers=(first.optimizer, None)).train()
        model = llama()
        optimizer = torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.ones(1))])
        with pytest.raises(zero3_ckpt.Zero3CkptError, match="no part of the model"):
            job.trainer(tmp_path, model, optimizers=(optimizer, None)).train()

    Script().run(program)


@pytest.mark.parametrize("trains", [True, False])
@on_ranks
def test_an_adapter_is_saved_with_resized_embeddings(tmp_path, trains):
    import peft
    import safetensors.torch
    import transformers

    def program(job):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        model.resize_token_embeddings(35, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
        trainer = job.trainer(tmp_path, model)
        if trains:
            trainer.train()
        if trains and not transformers.__version__.startswith("4."):
            # This resets accelerate's state, which the Trainer's own save needed before.
            transformers.TrainingArguments(tmp_path, use_cpu=True, ddp_backend="gloo")
        trainer.save_model()
        dist.barrier()
        saved = safetensors.torch.load_file(f"{trainer.args.output_dir}/adapter_model.safetensors")
        assert any("embed_tokens" in name for name in saved)
        return saved

    save_a_model(tmp_path / "model")
    assert_like_ddp(program)


@pytest.mark.parametrize("kind", ["merged", "prompt"])
@on_ranks(timeout=40)
def test_a_merged_model_or_a_prompt_encoder_is_saved(tmp_path, kind):
    import peft
    import safetensors.torch

    def program(job):
        if kind == "merged":
            adapter, name = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"), "model"
        else:
            adapter, name = peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"), "adapter_model"
        trainer = job.trainer(tmp_path, peft.get_peft_model(llama(), adapter))
        trainer.train()
        if kind == "merged":
            trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()
        dist.barrier()
        return safetensors.torch.load_file(f"{trainer.args.output_dir}/{name}.safetensors")

    assert_like_ddp(program)


@on_ranks
def test_a_subclass_that_skips_the_constructor_saves_without_deepspeed(tmp_path):
    """TRL's PPO trainer is one."""

    def program(job):
        trainer = job.trainer(tmp_path, llama())
        del trainer.deepspeed
        trainer.save_model()
        dist.barrier()

    Script(is_plain=True).run(program)
    assert (tmp_path / "ddp/model.safetensors").exists()
