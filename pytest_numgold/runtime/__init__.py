"""The live process: thread pools, environment, determinism, rounding mode and tracing."""
