"""A gradient's way from autograd to its shard, which takes three files.

1. `grad_sync.py` receives it from autograd: in `.grad`, or call by call if several calls share the weight.
2. `pending.py` decides when it is reduced.
3. `reducer.py` averages it over the ranks, and adds this rank's part to DeepSpeed's shard.

`step.py` says what happens to gradients around a backward: after a failure, at `zero_grad()` and before the step. It
goes by the tables in `step_state.py`.
"""
