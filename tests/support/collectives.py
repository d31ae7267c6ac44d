"""Watches which parameters a rank puts into each collective, independently of the patch's own digest."""

import torch.distributed as dist

from tests.support.training import observe, one_backward, train


def record(engine, log):
    """Appends ("gather" or "reduce", names) to the log from now on."""
    names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
    for kind in ("gather", "reduce"):
        observe(engine.module, kind, lambda found, kind=kind: log.append((kind, sorted(names[id(p)] for p in found))))


def train_alike(model, loop=one_backward, prepare=lambda engine: None, **options):
    """Trains to plain PyTorch's weights, with the same collectives on every rank."""
    log, logs = [], [None] * dist.get_world_size()
    outcome = train(model, loop, prepare=lambda engine: (record(engine, log), prepare(engine)), **options)
    dist.all_gather_object(logs, log)
    assert log and all(other == log for other in logs)
    outcome.assert_right()
    return outcome
