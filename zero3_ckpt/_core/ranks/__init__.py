"""Notices when ranks that should issue the same collectives do not."""
