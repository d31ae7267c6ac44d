"""Gathers and reductions in two levels, for `zero_hpz_partition_size`. A job without that setting runs none of this.

[Note: two levels]
The setting divides the ranks into nodes. A rank's *peers* are the ranks at its position in every node, itself included.
Only peers talk across nodes, so each byte reaches another node once.

A gather first exchanges shards among peers. The result is the weight's *secondary shard*, and the secondary shards of
one node make up the whole weight. A rank keeps its secondary shard, so a later gather stays inside the node.
A reduction takes the same way back: it sums inside the node, and then among peers.
"""
