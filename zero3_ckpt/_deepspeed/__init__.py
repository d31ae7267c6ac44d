"""The private parts of DeepSpeed that the patch relies on. `patches.py` lists everything that it changes."""
