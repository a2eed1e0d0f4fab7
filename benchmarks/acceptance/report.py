"""The table of findings, printed as it grows."""

import statistics
from contextlib import contextmanager

import numpy as np

from mil_engine.bench.measure import seconds_of
from mil_engine.core.errors import MilError, first_line


class Report:
    def __init__(self):
        self.rows = []
        print("| Stage | What | Value | Verdict |\n|---|---|---|---|")

    def add(self, stage, what, value, verdict=""):
        self.rows.append({"stage": stage, "what": what, "value": value, "verdict": verdict})
        shown = f"{value:,.{0 if value >= 100 else 4}f}" if isinstance(value, float) else value
        print(f"| {stage} | {what} | {shown} | {verdict} |", flush=True)

    def require(self, stage, what, holds):
        self.add(stage, what, "yes" if holds else "no", "pass" if holds else "FAIL")

    def check(self, stage, what, error, limit):
        error = float(np.nan_to_num(error, nan=1e9, posinf=1e9))
        self.add(stage, f"{what} (limit {limit:g})", error, "pass" if error <= limit else "FAIL")

    def time(self, stage, what, work):
        """The median of three runs, after one to warm up."""
        work()
        self.add(stage, f"seconds, {what}", seconds := statistics.median(seconds_of(work) for _ in range(3)))
        return seconds

    @contextmanager
    def trying(self, stage, verdict="FAIL"):
        """Any error ends the stage, and the others still run."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, MilError) else f"{type(error).__name__}: {first_line(error)}"
            self.add(stage, "error", cause, verdict)
