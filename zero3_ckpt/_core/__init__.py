"""The training path: when each weight is gathered and released, and when each gradient is reduced.

Start with `state.py`, whose `ModelState` hears of every module call. `docs/how-it-works.md` has a tour.

Control runs one way. An object calls only those that it owns or was given, and they answer with return values. The only
callbacks are hooks that torch calls. Nothing here imports `_access/`, `_uneven/` or the diagnostics.
"""
