"""Gathering weights: what to gather ahead and to keep, and how.

`history.py` predicts the passes to come, `cache.py` says how much memory there is for them, `plan.py` spends it,
`prefetcher.py` follows that plan, and `gatherer.py` carries out its gathers.

Every decision follows from the order in which calls acquire sharded weights, and never from the graph or the clock. So
ranks that call the same modules decide alike. They ask each other only how much room they have, and whether a kept
weight has become stale.
"""
