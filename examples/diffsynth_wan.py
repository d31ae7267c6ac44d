"""LoRA on a small Wan-Animate-2 in DiffSynth's own training loop. docs/recipes.md has the command."""

import argparse
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from diffsynth.diffusion import DiffusionTrainingModule, ModelLogger, launch_training_task
from ranks import join_ranks, on_cpu

sys.path.append(str(Path(__file__).resolve().parent.parent))
from benchmarks.wan import WanAnimate2  # noqa: E402


class Training(DiffusionTrainingModule):
    """DiffSynth's own script loads the pretrained pipeline here. This has its transformer, with random weights."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 4, "text_dim": 8, "use_img_emb": False}
        self.wan = self.add_lora_to_model(WanAnimate2(checkpointing=True, **sizes), ["q", "k", "v", "o"], lora_rank=4)

    def forward(self, _: int) -> torch.Tensor:
        return self.wan(next(self.parameters()).new_empty(0))


class Clips(list):
    load_from_cache = False


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="output/diffsynth_wan")
arguments = parser.parse_args()
join_ranks()
accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if on_cpu() else [])
torch.manual_seed(0)
clips = Clips(range(4 * accelerator.num_processes))
launch_training_task(accelerator, clips, Training(), ModelLogger(arguments.output), num_workers=0)
