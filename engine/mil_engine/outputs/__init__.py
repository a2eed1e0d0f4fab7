"""What is written for a scored slide."""
