"""Import this before `deepspeed.initialize`. With ZERO3_CKPT=0 the import does nothing."""

from zero3_ckpt import _switches, install

if _switches.is_on("ZERO3_CKPT"):
    install()
