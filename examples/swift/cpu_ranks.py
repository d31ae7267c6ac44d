"""An ms-swift plugin that CPU ranks need, since there nothing else starts DeepSpeed's side of the process group."""

import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo needs no compiler.
deepspeed.init_distributed("gloo")
