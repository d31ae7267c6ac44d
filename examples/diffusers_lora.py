"""LoRA on a small Stable Diffusion, with a running average: SCRIPT=examples/diffusers_lora.py launch/deepspeed.sh

Both models are sharded from their construction on, and the frozen text encoder gets no engine. The main process alone
validates and saves. With --ddp, the same code runs under DDP.
"""

import argparse
import copy

import deepspeed
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from ranks import default_config, join_ranks
from transformers import CLIPTextConfig, CLIPTextModel

import zero3_ckpt.patch  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="output/diffusers_lora")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--ddp", action="store_true", help="train without DeepSpeed, to compare")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)
arguments = parser.parse_args()
join_ranks()
rank = torch.distributed.get_rank()
device = torch.device(deepspeed.get_accelerator().current_device_name())

# Replace these with from_pretrained() of your own models.
torch.manual_seed(0)
with device if arguments.ddp else deepspeed.zero.Init(config_dict_or_path=default_config()):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "bos_token_id": 0, "eos_token_id": 1}
    text_encoder = CLIPTextModel(CLIPTextConfig(**sizes, num_hidden_layers=2, num_attention_heads=2))
    unet = UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=16,
    )
text_encoder.requires_grad_(False).eval()
unet.requires_grad_(False).add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
noise_schedule = DDPMScheduler()


def adapter_of(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def loss_of(denoiser: torch.nn.Module, encoder: torch.nn.Module, seed: int) -> torch.Tensor:
    """Replace the random latents and tokens with your own data."""
    generator = torch.Generator().manual_seed(seed)
    latents, noise = torch.randn(2, 4, 4, 8, 8, generator=generator).to(device, unet.dtype)
    tokens = torch.randint(2, 64, (4, 6), generator=generator).to(device)
    times = torch.randint(1000, (4,), generator=generator).to(device)
    prediction = denoiser(noise_schedule.add_noise(latents, noise, times), times, encoder(tokens)[0]).sample
    return torch.nn.functional.mse_loss(prediction.float(), noise.float())


@torch.no_grad()
def validate() -> float:
    """Calling a sharded model takes all ranks, and copying it does not."""
    averaged = copy.deepcopy(unet)
    average.copy_to(adapter_of(averaged))
    return loss_of(averaged, copy.deepcopy(text_encoder), seed=0).item()


optimizer = torch.optim.AdamW(adapter_of(unet), lr=1e-2, eps=1e-4)
if arguments.ddp:
    model = torch.nn.parallel.DistributedDataParallel(unet)
else:
    model, *_ = deepspeed.initialize(model=unet, optimizer=optimizer, config=default_config())
average = EMAModel(adapter_of(unet), decay=0.9)

for step in range(1, arguments.steps + 1):
    loss = loss_of(model, text_encoder, seed=100 * step + rank)
    if arguments.ddp:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)  # The DeepSpeed config has the same.
        optimizer.step()
        optimizer.zero_grad()
    else:
        model.backward(loss)
        model.step()
    average.step(adapter_of(unet))
    if rank == 0 and step % 2 == 0:
        print(f"step {step}: validation {validate():.6f}", flush=True)

average.copy_to(adapter_of(unet))
if rank == 0:
    layers = convert_state_dict_to_diffusers(get_peft_model_state_dict(unet))
    StableDiffusionPipeline.save_lora_weights(arguments.output, unet_lora_layers=layers)
