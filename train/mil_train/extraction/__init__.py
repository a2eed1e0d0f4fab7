"""From slides to feature files."""
