"""Feature files: ours, and those of CLAM, TRIDENT and STAMP."""
