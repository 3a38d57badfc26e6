"""What a recording stores, and its commit."""
