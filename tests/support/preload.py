"""Slow imports that the fork server does once, so that each new pool of CPU ranks starts quickly."""

import deepspeed
import pytest  # noqa: F401
import torch._inductor.compile_fx  # noqa: F401

# Newer releases probe all their ops on the first read of this.
_ = deepspeed.ops.__compatible_ops__
