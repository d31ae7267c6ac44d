"""Makes a script for accelerate or transformers' Trainer do what it does under DDP. `docs/from-ddp.md` has the result.

libraries                  notices that a library has been imported, and checks that it looks as expected
accelerate, diffusers      each wrap that library
trainer, pretrained        wrap those of transformers
script_step                takes an engine's step where the script asks for it
first_step, script_source  serve a script that never asks
"""
