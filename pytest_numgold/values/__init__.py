"""This package turns any result into named arrays, and gives their digests."""
