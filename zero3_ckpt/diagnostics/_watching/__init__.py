"""Measures a running engine, and makes its report."""
