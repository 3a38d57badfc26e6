"""This package measures rounding noise, and derives tolerances and verdicts from it.

It runs no test. `probes.py` lists the ways to run one, and `measure.py` turns their results into
the one `Noise` that everything else here is a function of.
"""
