"""Scoring a slide from a part of its patches. `rounds.py` reads from top to bottom."""
