"""The SQLite file behind the index. It lies on this machine, since SQLite is unsafe on a network share."""

import logging
import os
import socket
import sqlite3
import weakref
from contextlib import suppress
from pathlib import Path
from time import tzname

from mil_engine.core.storage import cache_dir, digest
from mil_engine.scoring.reading import VERSION

log = logging.getLogger(__name__)

FEW_FOLDERS = 200  # these are read in about the time that a file takes to open
PATIENCE_S = 120
SCHEMA = """
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS stamps (id TEXT PRIMARY KEY, stamp TEXT, base TEXT, number INT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS stamps_base ON stamps (base, number);
CREATE TABLE IF NOT EXISTS entries (id TEXT PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS lookups (kind TEXT, value TEXT, id TEXT, PRIMARY KEY (kind, value, id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS rows (
    id TEXT PRIMARY KEY, case_key TEXT, rank TEXT, filters INT, day INT, words TEXT,
    written REAL, model TEXT, scored REAL, positive INT, flagged INT, distance REAL);
CREATE INDEX IF NOT EXISTS rows_rank ON rows (rank, filters, day);
CREATE INDEX IF NOT EXISTS rows_filters ON rows (filters, day);
CREATE INDEX IF NOT EXISTS rows_case ON rows (case_key);
CREATE INDEX IF NOT EXISTS rows_written ON rows (written);
CREATE INDEX IF NOT EXISTS rows_model ON rows (model, scored);
CREATE TABLE IF NOT EXISTS cells (id TEXT PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS cases (key TEXT PRIMARY KEY, name TEXT, case_id TEXT, json TEXT);
CREATE INDEX IF NOT EXISTS cases_name ON cases (name);
CREATE INDEX IF NOT EXISTS cases_id ON cases (case_id);
CREATE TABLE IF NOT EXISTS listed (name TEXT PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS outdated (name TEXT PRIMARY KEY) WITHOUT ROWID;
"""


def index_path(folder: Path) -> Path:
    """A cache may be shared by the machines of a cluster, and days are counted in local time."""
    name = digest(socket.gethostname(), str(folder.resolve()), VERSION, SCHEMA, tzname)[:24]
    return cache_dir() / "indexes" / f"{name}.sqlite"


def _connect(target: Path | str, owner: object) -> sqlite3.Connection:
    database = sqlite3.connect(target, PATIENCE_S, isolation_level=None, check_same_thread=False)
    weakref.finalize(owner, database.close).atexit = False
    database.executescript(f"PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32000; {SCHEMA}")
    return database


def in_memory(owner: object) -> sqlite3.Connection:
    return _connect(":memory:", owner)


def open_database(folder: Path, is_lasting: bool, owner: object, is_broken: bool = False) -> sqlite3.Connection:
    """In memory for a small folder, unless it `is_lasting`, and wherever a file cannot be had."""
    path = index_path(folder)
    with suppress(OSError), os.scandir(folder) as names:
        is_lasting = is_lasting or any(number == FEW_FOLDERS for number, _ in enumerate(names))
    try:
        if is_broken:
            path.unlink(missing_ok=True)
        if is_lasting:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # it holds paths and notes
            return _connect(path, owner)
    except (OSError, sqlite3.DatabaseError) as error:
        if not is_broken:
            return open_database(folder, is_lasting, owner, is_broken=True)
        log.warning("Cannot keep an index in %s (%s), so each start is slow; set MIL_CACHE", path.parent, error)
    return in_memory(owner)
