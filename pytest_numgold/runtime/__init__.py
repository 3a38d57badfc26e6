"""The live process: thread pools, determinism and the rounding mode."""
