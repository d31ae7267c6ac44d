"""Moves weights and gradients between ranks. Every collective of the patch starts here."""
