"""Trains ranks that call different modules. See [Note: uneven ranks].

The core runs on each rank as ever. Its gathers and reductions become requests in `collectives.py`, the ranks agree on
them in `negotiation.py`, and each rank carries out all of them.
"""
