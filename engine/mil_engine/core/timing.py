"""Timing the stages of a slide."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Seconds(dict[str, float]):
    """Time spent per stage. That of a stage within another counts only for the inner one."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.values())
        try:
            yield
        finally:
            inner = sum(self.values()) - counted
            self[name] = self.get(name, 0) + time.perf_counter() - start - inner

    def with_total(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in (self | {"total": sum(self.values())}).items()}
