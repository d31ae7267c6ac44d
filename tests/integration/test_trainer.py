"""transformers' Trainer from start to resume. This needs no library but transformers and accelerate."""

import os

import torch
import torch.distributed as dist

from tests.support import ranks, training


def train(folder, is_sharded, checkpoint=None):
    """Returns each step's loss. All samples are alike, so the course does not depend on the ranks."""
    import transformers
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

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
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "model")
        rows = [{"input_ids": [1, 2, 3, 5], "labels": [1, 2, 3, 5]}] * 8
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        if is_sharded:
            assert hasattr(trainer.model_wrapped, "_zero3_ckpt")
            trainer.model_wrapped.destroy()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def save_a_model(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    dist.barrier()


def test_trainer_trains_saves_and_resumes(tmp_path):
    ranks.run(save_a_model, tmp_path / "model")
    on_ddp = ranks.run(train, tmp_path / "ddp", is_sharded=False)[0]
    unbroken = ranks.run(train, tmp_path / "zero", is_sharded=True)[0]
    resumed = ranks.run(train, tmp_path / "zero", is_sharded=True, checkpoint=str(tmp_path / "zero/checkpoint-2"))[0]
    assert len(on_ddp) == 4 and on_ddp[-1] < on_ddp[0]
    torch.testing.assert_close([unbroken, resumed], [on_ddp, on_ddp], rtol=1e-4, atol=0)
