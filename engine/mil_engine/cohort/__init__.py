"""Label sheets, and joining their rows to files."""
