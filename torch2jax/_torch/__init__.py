"""What torch needs to give right answers."""
