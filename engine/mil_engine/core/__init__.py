"""What every stage uses, and what knows nothing of slides or models."""
