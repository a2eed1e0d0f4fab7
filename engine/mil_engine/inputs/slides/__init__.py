"""Finding slide files, opening them, and decoding their tiles."""
