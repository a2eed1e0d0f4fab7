"""Work in threads with bounded look-ahead."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")
MayStop = Callable[[], None]
"""Long work calls it often. It raises to stop that work."""


def ordered_map(work: Callable[[Item], Done], items: Iterable[Item], threads: int) -> Generator[Done]:
    """Like `map`, in threads. Items start in order, at most two per thread ahead of the consumer."""
    queue: deque[Future[Done]] = deque()
    pool = ThreadPoolExecutor(threads, "mil")
    try:
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > 2 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def one_ahead(
    work: Callable[[Item], Done], items: Iterable[Item], cancel: Callable[[], None]
) -> Generator[tuple[Item, Future[Done]]]:
    """Yield each item with the future of its work, while the next item's runs. `cancel` must end that work soon."""
    with ThreadPoolExecutor(1, "mil") as pool:
        try:
            waiting = None
            for item in items:
                upcoming = item, pool.submit(work, item)
                if waiting:
                    yield waiting
                waiting = upcoming
            if waiting:
                yield waiting
        finally:
            cancel()


class Closing(threading.Event):
    def stop_if_set(self) -> None:
        """A `MayStop`."""
        if self.is_set():
            raise CancelledError


def never_stop() -> None:
    """The `MayStop` of work that nobody cancels."""
