"""From labelled bags to a calibrated ensemble."""
