"""Weights outside an engine's calls: in `whole_weights()`, under `zero.Init`, and in a model that has no engine.

[Note: gathering on touch]
A torch function mode sees every operation of the user's code. One that needs a parameter's values gathers it, and
the parameter that was gathered longest ago is written back and released. Before each gather, ranks confirm that they
want the same weight. The mode exists only inside its block, so it costs the rest of a job nothing.
"""
