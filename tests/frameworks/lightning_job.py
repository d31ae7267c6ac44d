"""Usage: lightning_job.py FOLDER STEPS. It trains on CPU ranks, and resumes from the folder's `last.ckpt`."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from ranks import join_ranks

import zero3_ckpt.patch  # noqa: F401


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        loss = self.layers(batch).pow(2).mean()
        self.print(f"step {self.global_step}: loss {loss.item():.8f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class OnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()


folder, steps = sys.argv[1:]
join_ranks()
lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=OnCpu(stage=3, logging_batch_size_per_gpu=4),
    devices=2,
    max_epochs=int(steps),
    logger=False,
    callbacks=ModelCheckpoint(folder, save_last=True),
    enable_progress_bar=False,
)
last = Path(folder, "last.ckpt")
batches = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4)
trainer.fit(Regression(), batches, ckpt_path=last if last.exists() else None)
