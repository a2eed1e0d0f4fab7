"""Running unattended: one queue of slides, fed by a watched folder or over HTTP."""
