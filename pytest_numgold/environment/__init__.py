"""Reads what can change a result's last bits, and tells whether two readings match."""
