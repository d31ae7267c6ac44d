"""Connects the core to one model: builds its objects, and has them hear of module calls and reads of parameters."""
