"""This process's memory, in MiB, as Linux reports it."""

import re
from pathlib import Path


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak_memory():
    """Returns what is in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")
