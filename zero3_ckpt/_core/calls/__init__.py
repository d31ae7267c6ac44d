"""From when to when each call of a module needs its weights.

[Note: the lifetime of a call]
Autograd gives each node a sequence number as forward creates it, and backward always runs the ready node
with the highest number. The nodes of one module call have consecutive numbers. So backward passes through
the calls one at a time, from the last to the first.

An *exit* of a call is a node that made one of its results. The call *opens*, which gathers its weights, when
backward reaches an exit. It *closes*, which releases them, once backward runs a node from before the call's
start. Closing cannot come too early: if such a node is running, none of the call's nodes is ready, and any that
remain wait behind another exit, which opens the call again.

A call may compute more after its output, such as a penalty that it leaves in a global list. Backward would run those
nodes before it reached an exit. So such an output gets a node of its own, whose number is the call's highest.

[Note: the same order on every rank]
Ranks that call the same modules may still build different graphs: one has an extra operation or a hook, or its
module returns the input unchanged. A collective must not depend on that. So in backward, collectives start only
when something opens, and what opens next is settled by the calls alone:
- whatever encloses a call opens before it, whether or not the two share an exit;
- a result that the call did not compute is given a node of its own, so that the call has an exit;
- a non-reentrant checkpoint gathers for its whole region at once, wherever its recomputation starts and stops.
Ranks may close a call at different moments, but all have closed it before the next one opens.
"""
