"""DeepSpeed's quantized gathers, on any device."""

from unittest import mock

import deepspeed
import torch
from torch import nn

from tests.support.jobs import Job
from tests.support.training import stock


class Int8Kernels:
    """Does the job of DeepSpeed's CUDA kernels, so that the rest of its quantization code runs on any device."""

    Symmetric = None

    def load(self):
        return self

    def quantize(self, tensor, groups, *_):
        rows = tensor.float().view(groups, -1)
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        return (rows / scales).round().to(torch.int8).view(tensor.shape), scales.view(-1)

    def dequantize(self, tensor, scales, groups, *_):
        return (tensor.view(groups, -1) * scales.view(groups, 1)).half().view(tensor.shape)


def assert_quantized_like_stock(zero):
    def program(job):
        def block():
            narrow, wide = nn.Linear(64, 64, bias=False), nn.Linear(64, 128, bias=False)
            wide.weight.data *= 8  # A scale that is applied to another weight then shows.
            return nn.Sequential(
                narrow.requires_grad_(False), wide.requires_grad_(False), nn.Tanh(), nn.Linear(128, 64)
            )

        engine = job.engine(nn.Sequential(block(), block()))
        if "zero_quantized_nontrainable_weights" in zero:
            engine.optimizer.quantize_nontrainable_params()
        job.train(engine, loss=lambda step: engine(job.batch(step, 3, 64).half()).float().pow(2).mean())
        return {name: p.ds_tensor.float() for name, p in engine.module.named_parameters() if p.requires_grad}

    config = {"fp16": {"enabled": True, "initial_scale_power": 4}}
    with mock.patch.object(deepspeed.ops.op_builder, "QuantizerBuilder", Int8Kernels):
        with stock():
            expected = Job(False, zero, **config).run(program)
        found = Job(False, {**zero, "stage3_prefetch_bucket_size": 10**5}, **config).run(program)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
