"""A line for each change to a slide's folder, so that other processes need not look at every folder.

A writer adds its line first, and holds the folder's lock until it is done. So only the last line's change can be
unfinished, and a reader takes that one up again the next time.
"""

import os
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

from mil_engine.records.scan import ABSENT, HIDDEN

TAIL_BYTES = 4096


class Changes:
    def __init__(self, folder: Path) -> None:
        self._path = folder / HIDDEN / "changes"

    def add(self, slide_id: str) -> None:
        with self._path.open("ab") as file:
            file.write(f"\n{uuid.uuid4().hex[:12]} {quote(slide_id, safe='')}".encode())

    def _read(self, start: int) -> tuple[int, bytes]:
        try:
            with self._path.open("rb") as file:
                start = file.seek(start if start >= 0 else max(0, file.seek(0, os.SEEK_END) + start))
                return start, file.read()
        except ABSENT:
            return 0, b""

    def since(self, mark: str) -> tuple[list[str], str] | None:
        """The ids from that mark on, and the next mark. None if the log is no longer the one that was marked."""
        offset, _, token = mark.partition(" ")
        start, content = self._read(int(offset))
        return _parsed(start, content) if content.startswith(token.encode()) else None

    def end(self) -> tuple[list[str], str]:
        """The last id, if there is one, and its mark."""
        ids, mark = _parsed(*self._read(-TAIL_BYTES))
        return ids[-1:], mark


def _parsed(start: int, content: bytes) -> tuple[list[str], str]:
    names = (unquote(line.partition(b" ")[2]) for line in content.split(b"\n")[1:])
    last = max(0, content.rfind(b"\n"))
    mark = f"{start + last} {content[last : last + 13].decode('ascii', 'ignore')}"
    return [name for name in names if name.strip(".") and Path(name).name == name], mark
