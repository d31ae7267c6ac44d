"""Makes a save all or nothing, and lets a load take any whole checkpoint.

`_engine/` calls `saver.Saver` and `load.load_checkpoint`. Start with those, and then read `save.py`.
"""
