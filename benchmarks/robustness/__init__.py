"""Whether the default model holds on other sizes, scanners and cohorts: `python benchmarks/robust.py`."""
