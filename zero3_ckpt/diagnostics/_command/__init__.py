"""The `zero3-ckpt` command, and what it turns on in the processes that it starts."""
