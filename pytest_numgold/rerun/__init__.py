"""Running tests again, in other processes."""
