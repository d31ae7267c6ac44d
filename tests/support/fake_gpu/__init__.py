"""Runs DeepSpeed's GPU-only stream code on CPU ranks, and reports accesses that nothing orders.

Everything really runs in order. Beside that, a fake accelerator notes which stream each operator would be on and
what waits for what. So a report means that two accesses could overlap on a GPU, whatever the timing here.
It does not model NCCL's deadlocks, pinned memory, NVMe or autocast.
"""
