"""Gathering weights: what to gather ahead and to keep, and how.

`history.py` predicts the passes to come, `plan.py` spends the granted memory on them, `prefetcher.py` follows that
plan, and `gatherer.py` carries out its gathers.

Every decision follows from the order in which calls acquire sharded weights, and never from the graph or the clock. So
ranks that call the same modules decide alike. They ask each other only whether a kept weight has become stale.
"""
