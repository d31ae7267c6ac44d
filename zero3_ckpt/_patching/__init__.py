"""Connects the core to DeepSpeed and torch. `docs/patches.md` lists everything that this replaces in them."""
