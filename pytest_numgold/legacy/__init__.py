"""This package holds all that is known of the earlier stored formats.

A golden is checked by the rules under which it was recorded, because the digests of its arrays are
all that other machines have left. So what this code makes of a value must never change. Where it
shares code with `values`, the frozen goldens in `tests/formats` guard that code too.
"""
