"""The networks, their ensemble and its checkpoint."""
