"""Reads the manual's list of patches."""

import re

from tests.support.commands import ROOT


def documented_patches():
    """The labels in the first column of each table."""
    rows = [line for line in (ROOT / "docs/patches.md").read_text().splitlines() if line.startswith("| `")]
    return {label for row in rows for label in re.findall(r"`(.+?)`", row.split("|")[1])}
