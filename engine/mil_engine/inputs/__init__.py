"""Finding and opening slides and feature files."""
