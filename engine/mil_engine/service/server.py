"""Starting and stopping the HTTP service."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from mil_engine.core.errors import UsageError
from mil_engine.outputs.folder import Output
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result
from mil_engine.service.app import Access, Metrics, create_app
from mil_engine.service.guard import is_loopback
from mil_engine.service.jobs import Jobs
from mil_engine.service.watch import Watcher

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
    """Until SIGTERM or Ctrl-C. Call it from the main thread."""
    host, metrics, stop = settings.host, Metrics(), threading.Event()
    try:
        listener = socket.create_server(
            (host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}:{settings.port} ({error.strerror}); choose another --port"
        ) from error

    def finished(result: Result) -> None:
        metrics.count(result)
        on_result(result)

    names = (host, *settings.allowed_hosts, *([] if is_loopback(host) else [socket.gethostname()]))
    with listener, closing(Jobs(scorer, output, settings.queue, finished)) as jobs:
        app = create_app(jobs, settings.slides, metrics, Access(settings.token, frozenset(map(str.lower, names))))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        watching = None
        if settings.settle:
            watching = threading.Thread(
                target=Watcher([settings.slides], jobs, settings.settle, confined=True).run, args=[stop]
            )
            watching.start()
        log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        try:
            server.run([listener])
        finally:
            stop.set()
            if watching:
                watching.join()
