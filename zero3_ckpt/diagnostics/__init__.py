"""The residency report, the rank guard and the `zero3-ckpt` command. The patch never imports them."""
