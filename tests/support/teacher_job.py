"""Loads a pretrained model under zero.Init, and runs it with no engine. Usage: teacher_job.py NAME"""

import sys

import deepspeed
import torch
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import zero3_ckpt
from tests.support.counting import Bytes
from tests.support.training import device, gathered, is_gathered, make_config

name = sys.argv[1]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
torch.manual_seed(0)
tokens = torch.tensor([[5, 6, 7]], device=device())
inputs = {"input_ids": tokens}
if "wav2vec2" in name:
    inputs = {"input_values": torch.randn(1, 2000, device=device())}
elif "whisper" in name:
    inputs = {"input_features": torch.randn(1, 80, 3000, device=device()), "decoder_input_ids": tokens}
with torch.no_grad():
    expected = transformers.AutoModel.from_pretrained(name).to(device())(**inputs).last_hidden_state

sharding = HfDeepSpeedConfig(make_config())
sent_on_stock = None
if "gpt2" in name:  # Stock crashes on the others.
    with Bytes() as sent_on_stock:
        transformers.AutoModel.from_pretrained(name)
zero3_ckpt.install()
with deepspeed.zero.Init(config_dict_or_path=make_config()):
    torch.nn.Linear(1, 1)  # The first sharded parameter opens the channel, which takes one broadcast for the whole job.
with Bytes() as sent:
    teacher = transformers.AutoModel.from_pretrained(name)
if sent_on_stock:
    print(f"from_pretrained: {sent.total} bytes patched, and {sent_on_stock.total} on stock")
    assert sent.total <= sent_on_stock.total and sent.calls <= sent_on_stock.calls
assert not any(map(is_gathered, teacher.parameters()))

peaks = []
for module in teacher.modules():
    module.register_forward_hook(lambda *_: peaks.append(gathered(teacher.parameters())), prepend=True)
with torch.no_grad():
    torch.testing.assert_close(teacher(**inputs).last_hidden_state, expected, atol=1e-4, rtol=1e-4)
sizes = sorted(parameter.ds_numel for parameter in teacher.parameters())
assert 0 < max(peaks) <= sizes[-1] + sum(sizes) / 4, (max(peaks), sum(sizes))
torch.distributed.barrier()
print("The teacher is right.", flush=True)
torch.distributed.destroy_process_group()  # Otherwise a gloo thread may abort the process as it exits.
