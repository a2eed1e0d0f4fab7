"""From patches to an answer."""
