"""Makes plain PyTorch code work on a sharded parameter outside its module's call.

From the user's code down to the other ranks:

guard      the class that such a parameter has, which puts a lazy view in its place
views      lazy views, whose operators say whether they read or write
weight     gathers one weight for a read, and stores a write
casts      passes a change of dtype on to the shards
peers      finds out through the channel whether the other ranks do the same

`zero_init`, `engine` and `whole_weights` guard parameters. `process` has the patches that guarded ones need, and
`tensors` those of torch's tensors. `unclaimed` runs a model that has no engine, and `lone_calls` one that a rank calls
while it saves.
"""
