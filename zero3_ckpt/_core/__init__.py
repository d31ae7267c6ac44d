"""The training path: when each weight is gathered and released, and when each gradient is reduced.

Start with `state.py`, whose `ModelState` hears of every module call. `docs/how-it-works.md` has a tour.

Control runs one way. An object calls only those that it owns or was given, and they answer with return values. Control
comes back in only through torch's hooks and DeepSpeed's wrapped methods, and observers only listen. Nothing here
starts a thread, uses a store or patches torch, and it imports no other folder but `_compat/`.
"""
