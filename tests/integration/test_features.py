"""DeepSpeed's less common features, each against stock."""

import inspect
import itertools
import sys
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import set_z3_leaf_modules
from torch import nn

import zero3_ckpt
from tests.support import commands
from tests.support.jobs import PREFETCH, WIDTH, Job, assert_like_plain, assert_like_stock, stack, weights
from tests.support.models import Model, checkpointed
from tests.support.quantization import assert_quantized_like_stock
from tests.support.ranks import on_ranks, release
from tests.support.training import make_config, stock, train


def needs(condition, what):
    return pytest.mark.skipif(not condition, reason=f"this DeepSpeed has no {what}")


def two_calls(job, **options):
    engine = job.engine(stack(), **options)
    dtype = next(engine.module.parameters()).dtype
    job.train(
        engine, loss=lambda step: sum(engine(job.batch(step + i).to(dtype)).float().pow(2).mean() for i in (0, 5))
    )
    return weights(engine)


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        ({"communication_data_type": "bf16"}, 2**-10),
        ({"communication_data_type": "fp32", "bf16": {"enabled": True}}, 2**-8),
        ({"data_types": {"grad_accum_dtype": "fp32"}, "bf16": {"enabled": True}}, 2**-8),
        ({"gradient_predivide_factor": 4.0}, 1e-6),
    ],
    ids=["bf16_on_the_wire", "fp32_on_the_wire", "fp32_accumulation", "predivide"],
)
@on_ranks
def test_how_gradients_are_sent(config, tolerance):
    zero = {**PREFETCH, "reduce_bucket_size": 100, "reduce_scatter": "gradient_predivide_factor" not in config}
    assert_like_stock(two_calls, zero, tolerance, **config)


class Twice(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode, self.stem, self.blocks = mode, nn.Linear(WIDTH, WIDTH), stack()

    def forward(self, x):
        outputs = [self.stem(x), self.stem(x.flip(1))]
        for index, block in itertools.product(range(2), self.blocks):  # A block's two calls are far apart.
            outputs[index] = checkpointed(self.mode, block, outputs[index])
        return outputs[0] * outputs[1] + outputs[0]


HAS_MUON = "use_muon" in inspect.getsource(DeepSpeedZeroOptimizer_Stage3)


@needs(HAS_MUON, "Muon for stage 3")
@pytest.mark.core
@pytest.mark.parametrize("case", ["leaf", "reentrant"])
@on_ranks
def test_muon_orthogonalises_whole_gradients(case):
    def run(is_reference):
        model = Twice("reentrant" if case == "reentrant" and not is_reference else "off")
        if case == "leaf" and not is_reference:
            set_z3_leaf_modules(model.blocks[1], [nn.Sequential])
        config = make_config({"reduce_scatter": False, "reduce_bucket_size": 100})
        config["optimizer"] = {"type": "muon", "params": {"lr": 0.02, "torch_adam": True}}
        engine = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)[0]
        Job().train(engine)
        found = weights(model)
        engine.destroy()
        return found

    with torch._dynamo.config.patch(disable=True):
        with stock():
            expected = Job().run(lambda _: run(is_reference=True))
        torch.testing.assert_close(Job().run(lambda _: run(is_reference=False)), expected, atol=2e-3, rtol=0)


@needs(hasattr(DeepSpeedZeroOptimizer_Stage3, "_apply_muon_to_accumulated_grads"), "Muon that waits for the step")
@on_ranks
def test_muon_keeps_gradients_flat_where_it_waits_for_the_step():
    model = Model(depth=8)
    config = make_config({"reduce_scatter": False, "reduce_bucket_size": 100})
    config["optimizer"] = {"type": "muon", "params": {"lr": 0.02, "torch_adam": True}}
    engine = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)[0]
    with zero3_ckpt.watch(engine) as report:
        engine.backward(engine(*[Job().batch(step, 3, 4) for step in range(2)]))
    engine.destroy()
    assert report.gradient_peak_bytes < report.model_bytes / 4


@needs("allgather_sequential" in DeepSpeedZeroConfig.model_fields, "stage3_allgather_sequential")
@on_ranks
def test_sequential_gathers_prefetch_nothing():
    model = Model()
    train(model, zero={**PREFETCH, "stage3_allgather_sequential": True}).assert_flat(model.block_size)


@on_ranks
def test_offload_states():
    def program(job):
        engine = job.engine(stack(), lambda model: torch.optim.Adam(model.parameters(), lr=0.01))
        for _ in range(2):
            job.train(engine, 2)
            # DeepSpeed insists on its fused Adam, which needs a GPU. Its states have the same names as torch's.
            with mock.patch("deepspeed.ops.adam.fused_adam.FusedAdam", torch.optim.Adam):
                engine.offload_states(pin_memory=False)
            engine.reload_states()
        job.train(engine, 2)
        return weights(engine)

    assert_like_stock(
        program, {**PREFETCH, "stage3_max_reuse_distance": 10**9, "stage3_param_persistence_threshold": 8}
    )


@needs(release() >= (0, 17, 2), "TiledMLP")
@on_ranks
def test_tiled_mlp():
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    class Tiled(nn.Module):
        def __init__(self, is_tiled):
            super().__init__()
            self.is_tiled, self.up, self.down = is_tiled, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def inner(self, x):
            return self.down(self.up(x).tanh())

        def forward(self, x):
            return x + (
                TiledMLP.apply(Tiled.inner, self, x, 3, list(self.parameters())) if self.is_tiled else self.inner(x)
            )

    def program(job):
        engine = job.engine(nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Tiled(not job.is_plain) for _ in range(3))))
        job.train(engine, loss=lambda step: engine(job.batch(step, 1, 6, WIDTH)).pow(2).mean())
        return weights(engine)

    for zero in ({}, PREFETCH):
        assert_like_plain(program, {**zero, "reduce_bucket_size": 50})


@pytest.mark.slow
@on_ranks(fresh=True)
def test_ulysses():
    from deepspeed.sequence.layer import DistributedAttention

    def attend(*tensors):
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in tensors)
        return nn.functional.scaled_dot_product_attention(query, key, value).permute(2, 0, 1, 3).contiguous()

    class Layer(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).view(-1, 1, 2, WIDTH // 2)
            return x + DistributedAttention(attend, dist.group.WORLD)(heads, heads, heads, 1).reshape(x.shape)

    def program(job):
        engine = job.engine(stack(layer=Layer), sequence_parallel_size=2, data_parallel_size=1)
        assert engine.optimizer.sequence_parallel_size == 2
        job.train(engine)
        return weights(engine)

    assert_like_stock(program, {**PREFETCH, "reduce_bucket_size": 50})


def small_decoder(name, **more):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=32, num_hidden_layers=3, **sizes, **more)
    return getattr(transformers, f"{name}ForCausalLM")(config)


def train_decoder(job, model, same_batch=False, **config):
    engine = job.engine(model, **config)
    for step in range(3):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank() * (not same_batch))
        tokens = torch.randint(32, (3, 6), generator=generator).to(engine.device)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    return {name: parameter.ds_tensor.clone() for name, parameter in model.named_parameters()}


@needs(release() >= (0, 20), "AutoTP for stage 3")
@pytest.mark.slow
@on_ranks(fresh=True, size=4)
def test_autotp():
    options = {"same_batch": True, "tensor_parallel": {"autotp_size": 2}}
    assert_like_stock(lambda job: train_decoder(job, small_decoder("Llama"), **options), PREFETCH)


@needs(release() >= (0, 20), "AutoEP for stage 3")
@pytest.mark.slow
@on_ranks(fresh=True)
def test_autoep():
    experts = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}

    def program(job):
        return train_decoder(job, small_decoder("Mixtral", num_local_experts=4), expert_parallel=experts)

    assert_like_stock(program, PREFETCH)


@needs(release() >= (0, 20), "AutoEP for stage 3")
@pytest.mark.slow
@on_ranks(fresh=True)
def test_a_checkpoint_of_autoep_is_whole_and_checked(tmp_path):
    experts = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
    model = small_decoder("Mixtral", num_local_experts=4)
    trained = [parameter for name, parameter in model.named_parameters() if "embed" not in name]
    config = make_config({}, expert_parallel=experts, optimizer={"type": "Adam", "params": {"torch_adam": True}})
    engine = deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]
    saved = [parameter.ds_tensor.clone() for parameter in model.parameters()]
    for tag in ("other", "last"):
        engine.save_checkpoint(tmp_path, tag)
    for parameter in model.parameters():
        parameter.ds_tensor.zero_()
    engine.load_checkpoint(tmp_path)
    torch.testing.assert_close([parameter.ds_tensor for parameter in model.parameters()], saved, rtol=0, atol=0)
    if dist.get_rank() == 1:
        for path in tmp_path.glob("other/zero_pp_rank_1_*"):
            path.replace(tmp_path / "last" / path.name)
    with pytest.raises(zero3_ckpt.Zero3CkptError, match="another save"):
        engine.load_checkpoint(tmp_path)


@pytest.mark.slow
@on_ranks(fresh=True)
def test_a_universal_checkpoint(tmp_path):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    def program(job):
        first = job.engine(stack(), adam)
        job.train(first)
        first.save_checkpoint(tmp_path, "sharded")
        if dist.get_rank() == 0:
            folders = ["--input_folder", tmp_path / "sharded", "--output_folder", tmp_path / "universal"]
            workers = ["--num_extract_workers", 1, "--num_merge_workers", 1, "--inject_missing_state"]
            code, output = commands.command(
                sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders, *workers
            )
            assert code == 0, output
        dist.barrier()
        second = job.engine(stack(), adam, checkpoint={"load_universal": True})
        second(job.batch(0))
        second.load_checkpoint(tmp_path, "universal")
        torch.testing.assert_close(weights(second), weights(first))
        job.train(second)
        return weights(second)

    assert_like_stock(program, {**PREFETCH, "stage3_max_reuse_distance": 10**9})


@pytest.mark.core
@pytest.mark.parametrize("option", ["zero_quantized_weights", "zero_quantized_nontrainable_weights"])
@on_ranks(fresh=True)
def test_quantized_weights(option):
    assert_quantized_like_stock({option: True})
