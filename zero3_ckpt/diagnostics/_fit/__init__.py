"""Finds the settings with which a reported job fits a device."""
