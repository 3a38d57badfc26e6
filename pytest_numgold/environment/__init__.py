"""What can change a result's last bits: reading it, and telling whether two readings match."""
