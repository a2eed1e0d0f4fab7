"""Spreading items over a Ray cluster, with one long-lived worker for each GPU or group of cores."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from unittest import mock

from mil_engine.core.errors import BackendError, MilError, UsageError, first_line, install_hint
from mil_engine.core.machine import cores

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Done = TypeVar("Done")

CORES_PER_WORKER = 8
ATTEMPTS = 3


class _Worker:
    def __init__(self, start: Callable[[], Callable[[Any], Any]], threads: int) -> None:
        os.environ["MIL_THREADS"] = str(threads)
        cores.cache_clear()
        self._start = start
        self._work: Callable[[Any], Any] | None = None

    def run(self, item: object) -> object:
        try:
            self._work = self._work or self._start()
            return self._work(item)
        except MilError as error:
            return error  # raised again at home, without a remote traceback


def _connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: listen on loopback only
    try:
        import ray
    except ImportError as error:
        raise UsageError(f"--ray needs Ray; {install_hint('ray')}") from error
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == "local":
            # Ray's API server asks cloud metadata services where it runs, even with usage reporting and the
            # dashboard off. Nothing here needs that server, and no option leaves it out.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init("local", num_cpus=cores(), include_dashboard=False, object_store_memory=256 << 20, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"no Ray cluster at {address} ({first_line(error)}); check the address") from error
    return ray


def _places(nodes: list[dict[str, float]], gpus: bool) -> list[tuple[int, int]]:
    """(cores, GPUs) of each worker. GPUs, where there are some, leave the nodes without one idle."""
    on_gpus = gpus and any(node.get("GPU") for node in nodes)
    places = []
    for node in nodes:
        count = int(node.get("CPU", 0))
        workers = min(count, int(node.get("GPU", 0)) if on_gpus else max(2, count // CORES_PER_WORKER))
        places += [(count // workers, int(on_gpus)) for _ in range(workers)]
    return places


def spread(
    address: str,
    start: Callable[[], Callable[[Item], Done]],
    items: Iterable[Item],
    gpus: bool = True,
    give_up: Callable[[Item, str], Done] | None = None,
) -> Iterator[tuple[Item, Done]]:
    """Yield each item with its result, as they finish. Every worker calls `start` once, for its function.

    The item of a worker that dies goes to a new one. After three deaths `give_up` supplies its result.
    """
    waiting, deaths = deque(items), Counter[Item]()
    ray = _connect(address)
    try:
        places = _places([node["Resources"] for node in ray.nodes() if node["Alive"]], gpus)[: len(waiting)]
        if waiting and not places:
            raise BackendError(f"the Ray cluster at {address} has no cores; add a node")
        log.info("Spreading %d items over %d workers", len(waiting), len(places))

        def hire(place: tuple[int, int]) -> tuple[Any, tuple[int, int]]:
            return ray.remote(_Worker).options(num_cpus=place[0], num_gpus=place[1]).remote(start, place[0]), place

        idle = [hire(place) for place in places]
        running: dict[Any, tuple[Any, Item]] = {}
        while waiting or running:
            while waiting and idle:
                worker, item = idle.pop(), waiting.popleft()
                running[worker[0].run.remote(item)] = worker, item
            (finished,), _ = ray.wait(list(running))
            worker, item = running.pop(finished)
            try:
                done = ray.get(finished)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                ray.kill(worker[0])
                idle.append(hire(worker[1]))
                deaths[item] += 1
                if deaths[item] < ATTEMPTS:
                    log.warning("A worker died; its work goes to a new one")
                    waiting.append(item)
                    continue
                reason = f"{ATTEMPTS} workers died on it; run it alone to see why"
                if give_up is None:
                    raise BackendError(f"{item}: {reason}") from error
                done = give_up(item, reason)
            else:
                idle.append(worker)
            if isinstance(done, MilError):
                raise done
            yield item, done
    finally:
        ray.shutdown()
