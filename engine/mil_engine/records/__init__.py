"""A results folder: which scans it knows, whose they are, and which answer stands for each slide and case."""
