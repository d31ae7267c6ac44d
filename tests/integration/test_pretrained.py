"""The examples and loaders, on real pretrained models. These download from the Hugging Face hub."""

import re
import sys

import pytest
import torch

from tests.support import commands
from tests.support.commands import LAUNCHER, ROOT, TWO_RANKS, logged

pytestmark = pytest.mark.slow


def launch(script, *arguments, is_patched=True, self_check=""):
    variables = {"SCRIPT": str(ROOT / script), "HF_HUB_OFFLINE": "0", "ZERO3_CKPT": str(int(is_patched)), **TWO_RANKS}
    variables["ZERO3_CKPT_SELF_CHECK"] = self_check  # Checking each step of a real model takes minutes on a CPU.
    code, output = commands.command(LAUNCHER, *arguments, timeout=900, **variables)
    assert code == 0 and ("engine is patched" in output) == is_patched, output[-6000:]
    return output


def weights_in(folder, name="model"):
    import safetensors.torch  # The GPU check collects this file where no library is installed.

    return safetensors.torch.load_file(folder / f"{name}.safetensors")


def test_dpo_from_loading_to_export(tmp_path):
    output = launch("examples/dpo_lora.py", "--output", tmp_path / "patched")
    on_stock = launch("examples/dpo_lora.py", "--output", tmp_path / "stock", is_patched=False)
    resume = ("--resume", tmp_path / "patched/checkpoint-2")
    launch("examples/dpo_lora.py", "--output", tmp_path / "resumed", *resume, self_check="0")
    for name in ("loss", "eval_loss"):
        losses = logged(output, name)
        assert losses[-1] < losses[0] and losses == pytest.approx(logged(on_stock, name), rel=1e-3)
    merged = weights_in(tmp_path / "patched/merged")
    torch.testing.assert_close(merged, weights_in(tmp_path / "resumed/merged"), atol=2e-5, rtol=0)
    adapters = [weights_in(tmp_path / run, "adapter_model") for run in ("patched", "stock")]
    torch.testing.assert_close(*adapters, atol=2e-5, rtol=0)
    source = (
        "import peft, sys; model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]);"
        "model.merge_and_unload().save_pretrained(sys.argv[2])"
    )
    code, output = commands.command(sys.executable, "-c", source, tmp_path / "patched", tmp_path / "plain")
    assert code == 0, output
    torch.testing.assert_close(merged, weights_in(tmp_path / "plain"), atol=1e-6, rtol=0)


def test_the_cached_ranking_loss(tmp_path):
    script = "examples/sentence_transformers_pairs.py"
    losses = logged(launch(script, "--cached", "--output", tmp_path / "patched"))
    # Stock crashes on this job, so it is compared with DDP.
    expected = logged(launch(script, "--cached", "--config=", "--output", tmp_path / "ddp", is_patched=False))
    assert losses[-1] < losses[0] and losses == pytest.approx(expected, rel=1e-2)
    torch.testing.assert_close(weights_in(tmp_path / "patched"), weights_in(tmp_path / "ddp"), atol=1e-5, rtol=0)


def test_the_siamese_embedder(tmp_path):
    losses = logged(launch("examples/siamese_embedder.py", "--output", tmp_path))
    assert losses[-1] < losses[0] and (tmp_path / "pytorch_model.bin").exists()


@pytest.mark.parametrize("limit", ["1e8", "6e7"], ids=["fits", "does_not_fit"])
def test_grpo_sends_no_more_than_stock(limit, tmp_path):
    arguments = ("tests/support/counting.py", ROOT / "examples/grpo_lora.py", "--limit", limit, "--output", tmp_path)
    outputs = [launch(*arguments, is_patched=is_patched, self_check="0") for is_patched in (True, False)]
    patched, stock = (int(re.search(r"rank 0 sent (\d+) bytes", output)[1]) for output in outputs)
    print(f"GRPO sent {patched / 2**20:.0f} MiB patched and {stock / 2**20:.0f} MiB on stock")
    assert 0 < patched <= stock
    assert len(logged(outputs[0], "reward")) == 3 and logged(outputs[0], "reward") == logged(outputs[1], "reward")


def test_momentum_towers():
    moved, apart = re.search(
        r"up to (\S+), and differ .* up to (\S+)\.", launch("examples/momentum_towers.py")
    ).groups()
    assert float(apart) < 1e-3 * float(moved)


def test_the_diffusers_recipe(tmp_path):
    script = "examples/diffusers_lora.py"
    losses = logged(launch(script, "--output", tmp_path / "patched"), "validation")
    expected = logged(launch(script, "--ddp", "--output", tmp_path / "ddp", is_patched=False), "validation")
    assert len(losses) == 2 and losses == pytest.approx(expected, rel=1e-4)
    found, on_ddp = (weights_in(tmp_path / run, "pytorch_lora_weights") for run in ("patched", "ddp"))
    assert all(value.any() for value in found.values())
    torch.testing.assert_close(found, on_ddp, atol=2e-5, rtol=0)


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_teacher_that_no_engine_has(model):
    variables = {"SCRIPT": str(ROOT / "tests/support/teacher_job.py"), "HF_HUB_OFFLINE": "0", **TWO_RANKS}
    code, output = commands.command(LAUNCHER, model, timeout=900, **variables)
    assert code == 0 and "The teacher is right" in output, output[-6000:]
    print(*re.findall("from_pretrained: .*", output))
