"""The one way in which ranks talk outside the training's collectives.

[Note: the channel]
A rank that is stuck in a collective can say nothing, so each rank has a thread that answers for it. That thread has one
TCP connection, to the *hub* in the first rank's thread. Nothing is sent unless a rank asks for something.

The rendezvous store is not used. It may hold keys of an earlier attempt, and whoever keeps it alive after
`destroy_process_group()` spoils the next group on that port. The hub's address and secret travel in a collective
instead, so they belong to these very processes.

channel    what the rest of the package calls, and the thread's start and end
hub        holds the meetings, and passes questions on to all ranks
meetings   decides when a meeting is hopeless, with no ranks in it
progress   how far this rank has got
shards     what this rank sends to one that reads a weight alone
watchdog   notices ranks that have parted after a failure, or wait for long
link       questions and answers on one connection
network    makes the connections
ending     tells whether the program has failed
"""
