"""Any result as named arrays, and their digests."""
