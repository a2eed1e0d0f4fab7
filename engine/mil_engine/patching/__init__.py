"""From an open slide to the pixels of its tissue patches."""
