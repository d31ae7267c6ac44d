"""Runs one script for accelerate or transformers' Trainer under DDP and under ZeRO-3, on the same ranks."""

import contextlib
import os

import torch
import torch.distributed as dist

from tests.support import training
from tests.support.jobs import Job


class Script(Job):
    """`is_plain` means DDP. In `config`, a value of None leaves that key out."""

    def __init__(self, is_plain=False, zero=None, **config):
        super().__init__(is_plain, zero, **config)
        self._accelerators = []

    def deepspeed_config(self, **defaults):
        config = training.make_config(self.zero, **{"gradient_accumulation_steps": "auto", **defaults, **self.config})
        return {key: value for key, value in config.items() if value is not None}

    def accelerator(self, **options):
        from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

        if self.is_plain:
            options["cpu"] = training.device().type == "cpu"
        elif not self._accelerators:
            config = self.deepspeed_config(gradient_clipping="auto")
            options["deepspeed_plugin"] = DeepSpeedPlugin(config, zero3_init_flag=False)
        backend = InitProcessGroupKwargs(backend=dist.get_backend())
        self._accelerators.append(Accelerator(kwargs_handlers=[backend], **options))
        assert self._accelerators[-1].num_processes == dist.get_world_size()
        return self._accelerators[-1]

    def trainer(self, folder, model, settings=(), kind=None, **options):
        import transformers

        config = self.deepspeed_config(train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        usual = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "save_strategy": "no", "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            folder / ("ddp" if self.is_plain else "zero"),
            deepspeed=None if self.is_plain else config,
            use_cpu=training.device().type == "cpu",
            ddp_backend=dist.get_backend(),
            per_device_train_batch_size=2,
            report_to=[],
            disable_tqdm=True,
            **{**usual, **dict(settings)},
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(72).view(12, 6) % 32]
        trainer = (kind or transformers.Trainer)(model, arguments, train_dataset=rows, eval_dataset=rows, **options)
        self._accelerators.append(trainer.accelerator)
        return trainer

    def run(self, program):
        with fresh_state():
            try:
                return super().run(program)
            finally:
                for accelerator in self._accelerators:
                    if (wrapper := getattr(accelerator, "deepspeed_engine_wrapped", None)) is not None:
                        wrapper.engine.destroy()


@contextlib.contextmanager
def fresh_state():
    """Both libraries keep their settings in globals."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    variables = dict(os.environ)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def assert_like_ddp(program, zero=None, tolerance=1e-5, **config):
    expected = Script(is_plain=True).run(program)
    torch.testing.assert_close(Script(False, zero, **config).run(program), expected, atol=tolerance, rtol=tolerance)


def assert_like_stock(program, zero=None, tolerance=1e-5, **config):
    with training.stock():
        expected = Script(False, zero, **config).run(program)
    torch.testing.assert_close(Script(False, zero, **config).run(program), expected, atol=tolerance, rtol=tolerance)
