"""Watches which parameters a rank puts into each collective, independently of the patch's own digest."""

import torch.distributed as dist

from tests.support.training import one_backward, train

REDUCE = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"


def record(engine, log):
    """Appends ("gather" or "reduce", names) to the log from now on."""
    names = {id(parameter): name for name, parameter in engine.module.named_parameters()}

    def logging(kind, function):
        def run(parameters, *args, **kwargs):
            log.append((kind, sorted(names[id(parameter)] for parameter in parameters)))
            return function(parameters, *args, **kwargs)

        return run

    for parameter in engine.module.parameters():
        parameter.all_gather_coalesced = logging("gather", parameter.all_gather_coalesced)
    setattr(engine.optimizer, REDUCE, logging("reduce", getattr(engine.optimizer, REDUCE)))


def train_alike(model, loop=one_backward, prepare=lambda engine: None, **options):
    """Trains to plain PyTorch's weights, with the same collectives on every rank."""
    log, logs = [], [None] * dist.get_world_size()
    outcome = train(model, loop, prepare=lambda engine: (record(engine, log), prepare(engine)), **options)
    dist.all_gather_object(logs, log)
    assert log and all(other == log for other in logs)
    outcome.assert_right()
    return outcome
