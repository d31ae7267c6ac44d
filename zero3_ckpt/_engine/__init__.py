"""Finds each new engine, and wraps its methods. Each wrapper calls the core and the features in a visible order.

`docs/patches.md` lists everything that the package replaces in torch and DeepSpeed.
"""
