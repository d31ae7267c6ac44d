"""The model of train.py under Lightning's DeepSpeedStrategy. docs/recipes.md has the command."""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from ranks import join_ranks, on_cpu
from train import TwoBranches

import zero3_ckpt.patch  # noqa: F401


class Towers(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = TwoBranches(depth=12, checkpointing="nonreentrant")

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.model(*batch.unbind(1))
        self.print(f"step {self.global_step}: loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


class CpuStrategy(DeepSpeedStrategy):
    """Lightning refuses DeepSpeed on CPU ranks. This skips its checks, and is not needed on GPUs."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)  # Lightning hands the device's index to DeepSpeed.

    def setup_distributed(self) -> None:
        self.set_world_ranks()


join_ranks()
lightning.seed_everything(0)
ranks = int(os.environ["WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy=(CpuStrategy if on_cpu() else DeepSpeedStrategy)(stage=3, logging_batch_size_per_gpu=4),
    precision="32-true" if on_cpu() else "bf16-true",
    devices=ranks,
    max_epochs=4,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Towers(), torch.utils.data.DataLoader(torch.randn(4 * ranks, 2, 8), batch_size=4))
