"""Gathering weights. `prefetcher.py` decides what to gather and to keep, and `gatherer.py` carries that out.

The prefetcher's decisions follow from the order in which calls acquire sharded weights, and never from the graph or the
clock. So ranks that call the same modules decide alike. They have to ask each other only two things, each in one small
all-reduce: whether a kept weight has become stale, and whether repeated calls run without gradients on every rank.
"""
