"""Scoring held-out slides, and reporting on it."""
