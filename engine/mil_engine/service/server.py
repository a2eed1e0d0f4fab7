"""Starting and stopping the HTTP service."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from mil_engine.core.errors import UsageError
from mil_engine.outputs.folder import Output
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result
from mil_engine.service.app import Access, create_app
from mil_engine.service.guard import is_loopback
from mil_engine.service.jobs import Jobs
from mil_engine.service.metrics import Metrics
from mil_engine.service.watch import POLL_S, Watcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    slides: Path
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    queue: int = 64
    settle: float | None = None
    """If given, the slide folder is also watched."""

    def __post_init__(self) -> None:
        if not self.token and not all(map(is_loopback, (self.host, *self.allowed_hosts))):
            raise UsageError("other machines could read the results; set a token in $MIL_TOKEN, or stay on 127.0.0.1")


def serve(scorer: Scorer, output: Output, settings: Settings, on_result: Callable[[Result], None]) -> None:
    """Until SIGTERM or Ctrl-C, or `DeviceLostError`. Call it from the main thread."""
    host, metrics, stop = settings.host, Metrics(), threading.Event()
    try:
        listener = socket.create_server(
            (host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}:{settings.port} ({error.strerror}); choose another --port"
        ) from error
    # Connections inherit it. Without it, each small answer waits 40 ms for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def finished(result: Result) -> None:
        metrics.count(result)
        on_result(result)

    names = (host, *settings.allowed_hosts, *([] if is_loopback(host) else [socket.gethostname()]))
    with listener, closing(Jobs(scorer, output, settings.queue, finished, settings.slides)) as jobs:
        access = Access(settings.token, frozenset(map(str.lower, names)))
        app = create_app(jobs, settings.slides, metrics, access, bool(settings.settle))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        def keep_watch() -> None:
            """Whatever ends the watcher ends the service, so that a supervisor starts both again."""
            try:
                if settings.settle:
                    Watcher([settings.slides], jobs, settings.settle, confined=True).run(stop)
                while not (jobs.lost or stop.wait(POLL_S)):
                    pass
            finally:
                server.should_exit = True

        log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        with ThreadPoolExecutor(1, "mil-watch") as pool:
            watching = pool.submit(keep_watch)
            try:
                server.run([listener])
            finally:
                stop.set()
            watching.result()
