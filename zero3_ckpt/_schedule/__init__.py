"""When ranks communicate: what to gather ahead, keep and reduce.

Every decision here follows from the order in which calls acquire sharded weights. None looks at the graph or the
clock, so ranks that call the same modules decide alike without talking to each other.
"""
