"""Checks the patch on the user's own job and devices, with no unsharded model to compare with.

[Note: the self-check]
A projection on a fixed pseudo-random vector is linear. So the projection of a whole tensor is the sum of those of its
shards, and that of an average is the average of the projections. Each rank reduces every weight that it gathers, and
every gradient that autograd gives it, to a few numbers in this way. One all-reduce then shows whether they add up.

The numbers stay on the device until the optimizer's step, or until an evaluation returns its outputs. An earlier wait
would put the streams in order, and so hide the races that the check is there to find.

Nothing here shares code with the gathers and reductions that it checks. They only report to it.
"""
