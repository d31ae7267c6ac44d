"""Gives the optimizer and the training loop what they would have under DDP. `docs/optimizers.md` has the result.

choice, probe              choose what a parameter holds while it is stepped, which is its placement
update                     takes the step, through `whole_tensors` or, on flat shards, `partial_steps`
state, groups              keep the user's parameters in the optimizer, and give DeepSpeed the form that it expects
methods                    adapts what the user's code calls on its optimizer
gradients                  stands behind `.grad`
clipping                   clips it for a framework
direct_backward            scales a `loss.backward()`
"""
