"""Controls the live process: its thread pools, its generators and its rounding mode."""
