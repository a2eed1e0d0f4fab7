"""What all commands share on the terminal: logs and progress on stderr, and errors in one line."""

import io
import logging
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import click

from mil_engine.core.errors import OUT_OF_MEMORY, MilError, UsageError, first_line, install_hint

EXTRAS = {
    **dict.fromkeys(("torch", "timm", "transformers", "onnx", "onnxscript", "tomli_w", "huggingface_hub"), "train"),
    **dict.fromkeys(("sklearn", "scipy", "matplotlib"), "validate"),
    **dict.fromkeys(("fastapi", "uvicorn", "prometheus_client"), "serve"),
    "highdicom": "dicom",
}
PLAIN_PROGRESS_EVERY_S = 10


def printable(text: str) -> str:
    """A file or class name cannot then start a new line, or steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str) -> None:
    print(printable(text), flush=True)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)  # looked up now: a progress bar swaps it
        if record.exc_info:
            traceback.print_exception(record.exc_info[1])


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would keep the last of two values, and drop the first without a word."""
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                raise click.UsageError(f"{option.opts[0]} is given {count} times, and takes one value", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # NumPy does only small sums here, and its idle BLAS threads would spin on the encoder's cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a slide name outside the console's encoding
        for package in ("mil_engine", "mil_train", "mil_export"):
            logger = logging.getLogger(package)
            logger.setLevel(logging.INFO)
            logger.handlers, logger.propagate = [_Log()], False
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as missing:
            if not (extra := EXTRAS.get((missing.name or "").partition(".")[0])):
                raise
            error: MilError = UsageError(f"{missing.name} is not installed; {install_hint(extra)}")
        except MilError as raised:
            error = raised
        except MemoryError:
            error = MilError(OUT_OF_MEMORY)
        except BrokenPipeError:
            raise
        except OSError as raised:
            cause = f"{raised.filename or 'a file'}: {raised.strerror or first_line(raised)}"
            error = MilError(f"{cause}; check the path, its rights and the free space")
        click.echo(f"Error: {printable(str(error))}", err=True)
        ctx.exit(error.exit_status)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; elsewhere a line now and then."""
    if not sys.stderr.isatty():
        said = began = time.monotonic()
        first = latest = 0

        def line(done: int, total: int) -> None:
            nonlocal said, began, first, latest
            now = time.monotonic()
            if done < latest or not done:  # the next slide or stage
                began, first = now, done
            latest = done
            if now - said > PLAIN_PROGRESS_EVERY_S and done > first:
                said, left = now, timedelta(seconds=round((total - done) * (now - began) / (done - first)))
                print(f"{title}: {done} of {total}, {left} left", file=sys.stderr, flush=True)

        yield line
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title, total=None)

        def update(done: int, total: int) -> None:
            if done < bar.tasks[0].completed:
                bar.reset(task)
            bar.update(task, completed=done, total=total)

        yield update
