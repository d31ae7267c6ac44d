"""The training path: when each weight is gathered and released, and when each gradient is reduced.

Start with `state.py`, whose `ModelState` hears of every module call.

CommContext    one for each set of ranks: the hash of collectives, and the check before a step
ModelState     one for each model, which owns the following
  ForwardCalls, BackwardCalls    the running and the open calls
  Prefetcher, Cache              the plan, the gathered weights, and how many may be kept
  Step, GradSync                 the state of the optimizer's step, and the gradients on their way
  Collectives                    every point at which the training path needs the other ranks
  Gatherer, Reducer, Streams     the collectives themselves, their buffers, and the waits between streams
  ParamGroup                     the weights that each call of a block or other module gathers
ShardedParam   one for each parameter: its `.data` and `ds_status`, and the writing back of edits

A profile shows the ranges `zero3_ckpt::all_gather`, `copy_out` and `reduce_scatter`.

Control runs one way. An object calls only those that it owns or was given, and they answer with return values. Control
comes back in only through torch's hooks and DeepSpeed's wrapped methods, and observers only listen. Nothing here
starts a thread, uses a store or patches torch, and it imports no other folder but `_compat/`.
"""
