"""Predicts what AdamW, Adafactor and Muon cost Llama 3 8B on H100s, with the patch. Nothing runs on a GPU."""

import argparse
import os
from collections.abc import Callable
from statistics import mean
from typing import NamedTuple
from unittest import mock

from simulated import JOBS, in_new_process, warmed_up  # It chooses DeepSpeed's accelerator, so it comes first.

# isort: split
import simulated_gpu
import torch
from measure import start_quietly
from simulated_gpu import NETWORKS, Memory, Network
from torch import nn, optim
from torch.utils.flop_counter import FlopCounterMode

from zero3_ckpt._core.placement import owners_of

FULLY_TRAINED = ["llama-8b-full-once", "llama-8b-full-twice"]
GIB = 2**30
CAPACITY = 80 * GIB


class MuonWithAdamW(optim.Optimizer):
    """Muon steps the blocks' matrices, and AdamW the embedding, the head and the norms."""

    def __init__(self, model: nn.Module) -> None:
        matrices = [p for p in model.model.layers.parameters() if p.dim() == 2]
        taken = set(matrices)
        self.parts = [optim.Muon(matrices), optim.AdamW([p for p in model.parameters() if p not in taken], fused=True)]
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        for part in self.parts:
            part.state = self.state

    def step(self) -> None:
        for part in self.parts:
            part.step()


OPTIMIZERS: dict[str, Callable[[nn.Module], optim.Optimizer]] = {
    "AdamW": lambda model: optim.AdamW(model.parameters(), fused=True),  # The quickest kind is the strictest baseline.
    "Adafactor": lambda model: optim.Adafactor(model.parameters()),
    "Muon": MuonWithAdamW,
}


class Cost(NamedTuple):
    """What it takes to step one whole tensor, or all that a rank owns."""

    elements: int
    state_bytes: int
    flops: int  # Only matrix products count, so for Muon these are Newton-Schulz's.
    seconds: float


class Prediction(NamedTuple):
    step_seconds: float
    update_seconds: float
    peak: int
    update_peak: int


def state_bytes(optimizer: optim.Optimizer, parameters: list[nn.Parameter]) -> int:
    return sum(value.nbytes for parameter in parameters for value in optimizer.state.get(parameter, {}).values())


def parameters_of(optimizer: optim.Optimizer) -> list[nn.Parameter]:
    """They are in the order of DeepSpeed's sub-groups, by which `owners_of` breaks ties."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensor_costs(job: str, name: str) -> list[Cost]:
    """Steps each parameter alone, with no engine."""
    with torch.device("meta"):
        model, _ = JOBS[job].build()
    optimizer = OPTIMIZERS[name](model.to_empty(device="cpu"))

    def cost_of(parameter: nn.Parameter) -> Cost:
        parameter.grad = torch.zeros_like(parameter)
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        seconds, _ = simulated_gpu.measure(optimizer.step)
        parameter.grad = None
        return Cost(parameter.numel(), state_bytes(optimizer, [parameter]), counter.get_total_flops(), seconds)

    parameters = parameters_of(optimizer)
    with simulated_gpu.Operators():  # In this model the shape decides which optimizer steps a parameter.
        by_shape = {shape: cost_of(parameter) for shape, parameter in {p.shape: p for p in parameters}.items()}
    return [by_shape[parameter.shape] for parameter in parameters]


def rank_costs(tensors: list[Cost], ranks: int) -> list[Cost]:
    owned: list[list[Cost]] = [[] for _ in range(ranks)]
    for tensor, owner in zip(tensors, owners_of([tensor.elements for tensor in tensors], ranks), strict=True):
        owned[owner].append(tensor)
    return [Cost(*(sum(getattr(cost, field) for cost in own) for field in Cost._fields)) for own in owned]


def busiest(costs: list[Cost]) -> list[int]:
    """The ranks that lead in any of the costs, since the slowest need not be the fullest."""
    return sorted({column.index(max(column)) for column in zip(*costs, strict=True)})


def predict(job: str, name: str, network: Network, rank: int, owned: Cost | None) -> Prediction:
    """`owned` is None for an optimizer that steps flat shards."""
    if owned:
        os.environ["ZERO3_CKPT_PLACEMENT"] = "owners"  # The probe that would choose this needs real values.
    simulated_gpu.become_rank_of(network, CAPACITY, rank)
    start_quietly("gloo")
    # The simulated device's tensors are on the CPU, so the patch would ask whether the state fits the host.
    on_device = mock.patch("zero3_ckpt._optimizer.choice._free_memory", lambda _: CAPACITY - Memory.in_use)
    with on_device, simulated_gpu.Operators():
        run = warmed_up(job, "patched", make_optimizer=OPTIMIZERS[name])
        step_seconds, peak = simulated_gpu.measure(run.step)
        run.differentiate()
        update_seconds, update_peak = simulated_gpu.measure(run.update)
    assert not run.model.skipped_steps, "DeepSpeed took the meaningless values for an overflow"
    if owned:
        held = state_bytes(run.optimizer, parameters_of(run.optimizer))
        assert held == owned.state_bytes, f"rank {rank} holds {held} bytes of state, and not {owned.state_bytes}"
    return Prediction(step_seconds, update_seconds, peak, update_peak)


def compare(job: str, network: Network, tensors: dict[str, list[Cost]]) -> None:
    """Prints a row for each optimizer. AdamW has to be the first."""
    for name, costs in tensors.items():
        if name == "AdamW":  # Its ranks are all alike.
            worst = baseline = in_new_process(predict, job, name, network, 0, None)
            ranks, states, balance = [0], [sum(cost.state_bytes for cost in costs) / network.ranks], ""
        else:
            by_rank = rank_costs(costs, network.ranks)
            ranks = busiest(by_rank)
            predictions = [in_new_process(predict, job, name, network, rank, by_rank[rank]) for rank in ranks]
            worst = Prediction(*map(max, zip(*predictions, strict=True)))
            states, flops = [cost.state_bytes for cost in by_rank], [cost.flops for cost in by_rank]
            balance = f"{max(flops) / mean(flops):.2f}" if name == "Muon" else ""
        largest = max(cost.state_bytes for cost in costs)
        cells = [
            job,
            str(network.ranks),
            name,
            f"{1000 * worst.step_seconds:.0f}",
            f"{worst.step_seconds / baseline.step_seconds:.2f}",
            f"{1000 * worst.update_seconds:.0f}",
            f"{worst.peak / GIB:.1f}",
            f"{worst.update_peak / GIB:.1f}",
            " / ".join(f"{size / 2**20:.1f}" for size in (max(states), mean(states), largest)),
            balance,
            ", ".join(map(str, ranks)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=FULLY_TRAINED, default=FULLY_TRAINED)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["nvlink-8", "infiniband-64"])
    arguments = parser.parse_args()
    print(
        "| Job | Ranks | Optimizer | Simulated step ms | Over AdamW's | Update ms | Simulated peak GiB "
        "| Update's peak GiB | State MiB: fullest rank / mean / largest tensor | Newton-Schulz FLOPs: most over mean "
        "| Ranks simulated |\n|---|--:|---|--:|--:|--:|--:|--:|--:|--:|---|"
    )
    for job in arguments.jobs:
        tensors = {name: in_new_process(tensor_costs, job, name) for name in OPTIMIZERS}
        for network in arguments.networks:
            compare(job, NETWORKS[network], tensors)
