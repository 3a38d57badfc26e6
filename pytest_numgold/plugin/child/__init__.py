"""Running tests in another process."""
