"""Reductions in two levels. See [Note: two levels]."""

import torch
from deepspeed import comm
from torch import Tensor

from zero3_ckpt._compat import engines
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.hpz.nodes import Nodes
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.gradients import GradientCheck
from zero3_ckpt._core.streams import Streams


class TwoLevelReducer(Reducer):
    """A `Reducer` that sums inside the node first, so that only the node's sums cross to other nodes."""

    def __init__(
        self,
        optimizer: engines.Optimizer,
        streams: Streams,
        rank_check: RankCheck,
        observer: GradientCheck,
        nodes: Nodes,
    ) -> None:
        super().__init__(optimizer, streams, rank_check, observer)
        self._nodes = nodes

    def _pack(self, weights: list[ShardedParam], dtype: torch.dtype) -> Tensor:
        """Returns a table for each rank of this node, with the rows of that rank's peers."""
        rows = super()._pack(weights, dtype)
        return rows.view(self._nodes.count, self._nodes.size, -1).transpose(0, 1).contiguous()

    def _reduce_scatter(self, weights: list[ShardedParam], rows: Tensor) -> None:
        nodes = self._nodes
        of_node = rows.new_empty(rows.shape[1:])
        own = rows.new_empty(rows.shape[2])
        with self._streams.reducing((rows, of_node, own)):
            rows.div_(weights[0].ranks)  # Dividing first keeps a sum in fp16 from overflowing.
            comm.reduce_scatter_fn(of_node.view(-1), rows.view(-1), group=nodes.inside)
            comm.reduce_scatter_fn(own, of_node.view(-1), group=nodes.across)
            self._streams.wait_if_first_collective()
            parameters = [weight.parameter for weight in weights]
            self.optimizer.partition_grads(parameters, own.split_with_sizes([w.shard_size for w in weights]))
