"""Using the cores: a process for each network, and one thread in each.

A step is many small operations. Threads gain little on those, and they wait for each other in a spin, so that one other
busy program slows them many times over.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

from mil_engine.core.errors import ModelError
from mil_engine.core.machine import cores

Done = TypeVar("Done")
Report = Callable[[float], None]
"""Takes the share of a job that is done."""

WORKER_BYTES = 500e6


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        with threadpool_limits(count):
            torch.set_num_threads(count)
            yield
    finally:
        torch.set_num_threads(before)


def _enter_fork() -> None:
    """PyTorch mends its thread pool at the first use after a fork, and aborts if autograd's threads race to do that."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _try_backward() -> None:
    _enter_fork()
    try:
        torch.ones(1, requires_grad=True).sum().backward()
    except RuntimeError:
        os._exit(1)


def _forks_can_train() -> bool:
    """They cannot once autograd has started threads in this process, as after an export and a training step."""
    process = multiprocessing.get_context("fork").Process(target=_try_backward, daemon=True)
    with threads(1), torch.enable_grad():
        process.start()
    process.join()
    return process.exitcode == 0


def workers_for(cached_bytes: float) -> int:
    """How many jobs that each keep so much can run at once, in half of the memory."""
    # A fork shares the bags and the imports. It is unsafe on other systems, and beside PyTorch's threads for a GPU.
    if sys.platform != "linux" or torch.accelerator.is_available() or multiprocessing.current_process().daemon:
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    count = min(cores(), int(memory / 2 / (WORKER_BYTES + cached_bytes)))
    return count if count > 1 and _forks_can_train() else 1


def _work(job: Callable[[Report], Done], home: Connection, inherited: Sequence[Connection]) -> None:
    def send(kind: str, content: object) -> None:
        try:
            home.send_bytes(pickle.dumps((kind, content)))  # `send` would pass tensors through /dev/shm
        except BrokenPipeError:  # the run was killed
            os._exit(1)

    _enter_fork()
    for each in inherited:
        each.close()
    try:
        send("done", job(lambda share: send("progress", share)))
    except Exception as error:  # raised again at home
        error.add_note(traceback.format_exc())
        send("error", error)


def run_jobs(jobs: Sequence[Callable[[Report], Done]], workers: int, progress: Report) -> list[Done]:
    """Each job's result, in order. To be called on one thread, if there are several `workers`."""
    shares, results = [0.0] * len(jobs), dict[int, Done]()

    def report(index: int, share: float) -> None:
        shares[index] = share
        progress(sum(shares) / len(jobs))

    if min(workers, len(jobs)) == 1:
        return [job(lambda share, index=index: report(index, share)) for index, job in enumerate(jobs)]  # type: ignore[misc]

    torch.optim.Adam([torch.zeros(1)])  # its first use imports for a second, which every worker would repeat
    context, waiting = multiprocessing.get_context("fork"), deque(enumerate(jobs))
    running: dict[Connection, tuple[int, BaseProcess]] = {}

    def end(line: Connection) -> None:
        _, process = running.pop(line)
        process.kill()
        process.join()
        line.close()

    try:
        while waiting or running:
            while waiting and len(running) < workers:
                (index, job), (line, home) = waiting.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, home, [*running, line]), daemon=True)
                with home:
                    process.start()
                running[line] = index, process
            ready = wait(list(running))
            for line in [each for each in running if each in ready]:
                try:
                    kind, content = pickle.loads(line.recv_bytes())
                except (EOFError, OSError) as error:
                    raise ModelError(
                        "a training process died, perhaps for lack of memory; run the command again to go on, "
                        "with MIL_THREADS=1 or a lower training.cache_gb if it recurs"
                    ) from error
                if kind == "error":
                    raise content
                if kind == "progress":
                    report(running[line][0], content)
                else:
                    results[running[line][0]] = content
                    end(line)
    finally:
        for line in list(running):
            end(line)
    return [results[index] for index in range(len(jobs))]
