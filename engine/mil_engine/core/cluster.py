"""Spreading items over a Ray cluster, with one long-lived worker for each GPU or group of cores."""

import logging
import os
import site
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from mil_engine.core.errors import BackendError, DeviceLostError, MilError, UsageError, first_line, install_hint
from mil_engine.core.machine import cores

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Done = TypeVar("Done")

CORES_PER_WORKER = 8
ATTEMPTS = 3
PLACING_S = 120
HOMES = ("HOME", "USERPROFILE")


class _Worker:
    def __init__(self, start: Callable[[], Callable[[Any], Any]], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        cores.cache_clear()
        self._start = start
        self._work: Callable[[Any], Any] | None = None

    def is_placed(self) -> bool:
        return True

    def run(self, item: object) -> object:
        try:
            self._work = self._work or self._start()
            return self._work(item)
        except MilError as error:
            return error  # raised again at home, without a remote traceback


def _local_home(cleanup: ExitStack) -> dict[str, str]:
    """A new Ray head asks cloud metadata services where it runs, even with usage reporting off.

    It does not if its home folder holds the cluster launcher's file.
    """
    home = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {**dict.fromkeys(HOMES, home), "PYTHONUSERBASE": site.getuserbase()}


def _connect(address: str, cleanup: ExitStack) -> Any:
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
            with mock.patch.dict(os.environ, _local_home(cleanup)):
                ray.init("local", num_cpus=cores(), include_dashboard=False, object_store_memory=256 << 20, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"no Ray cluster at {address} ({first_line(error)}); check the address") from error
    cleanup.callback(ray.shutdown)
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

    The item of a worker that dies, or loses its GPU, goes to a new one. After three deaths `give_up` supplies its
    result. A worker gets items only once the cluster has found room for it.
    """
    waiting, deaths = deque(items), Counter[Item]()
    home = dict.fromkeys(HOMES, str(Path.home())) if address == "local" else {}
    with ExitStack() as cleanup:
        ray = _connect(address, cleanup)
        places = _places([node["Resources"] for node in ray.nodes() if node["Alive"]], gpus)[: len(waiting)]
        if waiting and not places:
            raise BackendError(f"the Ray cluster at {address} has no cores; add a node")
        log.info("Spreading %d items over %d workers", len(waiting), len(places))

        placing: dict[Any, tuple[Any, tuple[int, int]]] = {}

        def hire(place: tuple[int, int]) -> None:
            kind = ray.remote(_Worker).options(num_cpus=place[0], num_gpus=place[1])
            actor = kind.remote(start, home | {"MIL_THREADS": str(place[0])})
            placing[actor.is_placed.remote()] = actor, place

        for place in places:
            hire(place)
        idle: list[tuple[Any, tuple[int, int]]] = []
        running: dict[Any, tuple[Any, Item]] = {}
        while waiting or running:
            while waiting and idle:
                worker, item = idle.pop(), waiting.popleft()
                running[worker[0].run.remote(item)] = worker, item
            if not (ready := ray.wait([*running, *placing], timeout=None if running else PLACING_S)[0]):
                raise BackendError(
                    f"the Ray cluster at {address} had no room for {PLACING_S} s; free a node or add one"
                )
            if (finished := ready[0]) in placing:
                idle.append(placing.pop(finished))
                continue
            worker, item = running.pop(finished)
            try:
                if isinstance(done := ray.get(finished), DeviceLostError):
                    log.warning("%s", done)
                    raise done
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, DeviceLostError) as error:
                ray.kill(worker[0])
                hire(worker[1])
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
