"""Timing the stages of a slide."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Seconds(dict[str, float]):
    """Time spent per stage."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self[name] = self.get(name, 0) + time.perf_counter() - start

    def with_total(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in (self | {"total": sum(self.values())}).items()}
