"""The service's clients, in SQLite: each one's sketch, its token's hash, and its digest under the latest model.

A write is durable before it returns. Any thread or process may use the file, so an operator's change takes effect
at the service's next request.
"""

import contextlib
import hashlib
import os
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data.counting import Sketch
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"DKYC")
# The sketch comes last, because SQLite reads a row only as far as the columns that are asked for.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS clients (
    id TEXT PRIMARY KEY, token_hash BLOB NOT NULL UNIQUE, created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    texts INTEGER NOT NULL, words INTEGER NOT NULL, model TEXT, digest BLOB, sketch BLOB NOT NULL
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_WRITE_SECONDS, _SCRUB_SECONDS = 10, 1  # timeouts on other connections' locks; a scrub blocks writers meanwhile
_COMPRESSION_RATIO = 3  # typical of a sketch's JSON under zlib

NOT_YET_ERASED = "another program is reading the database, so the old bytes are still on the disk"


class Unavailable(InputError):
    """The file is full, locked for too long, or damaged."""


class Digest(NamedTuple):
    model: str | None  # the fingerprint of the model that made it
    value: bytes | None


NO_DIGEST = Digest(None, None)


def _hash(token: str) -> bytes:
    # A token is 256 random bits, so a salt or a slow hash would add nothing.
    return hashlib.sha256(token.encode()).digest()


def _columns(sketch: Sketch, digest: Digest) -> tuple[Any, ...]:
    return sketch.texts, sketch.words, *digest, zlib.compress(sketch.to_json().encode(), 1)


class Registry:
    def __init__(self, path: Path, create: bool = False) -> None:
        if not path.exists():
            if not create:
                raise InputError(f"{path}: no such database")
            outputs.require_writable(path)
            path.touch(0o600)
        self._path = path
        with self._connect() as db:
            kind, version = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
            if kind != _APPLICATION and db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise InputError(f"{path} is another program's database")
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}; upgrade dam-jax to open it")
            db.execute("PRAGMA journal_mode = WAL")
            if kind != _APPLICATION:
                db.executescript(_SCHEMA)

    @contextlib.contextmanager
    def _connect(self, timeout: float = _WRITE_SECONDS) -> Iterator[sqlite3.Connection]:
        try:
            uri = f"{self._path.resolve().as_uri()}?mode=rw"
            with contextlib.closing(sqlite3.connect(uri, timeout=timeout, isolation_level=None, uri=True)) as db:
                db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
                yield db
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"{self._path}: {error}") from error

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Holds a connection open, since SQLite checkpoints its write-ahead log whenever the last one closes.

        A thread also calls `scrub` every second, which completes any erasure that a reader had blocked.
        """
        stopped = threading.Event()

        def keep_scrubbing() -> None:
            while not stopped.wait(_SCRUB_SECONDS):
                with contextlib.suppress(Unavailable):  # requests report that
                    self.scrub(timeout=0)

        with self._connect() as db:
            db.execute("SELECT 1 FROM clients LIMIT 1").fetchall()  # a connection opens the log only at its first read
            (scrubber := threading.Thread(target=keep_scrubbing, daemon=True)).start()
            try:
                yield
            finally:
                stopped.set()
                scrubber.join()

    def add(self, sketch: Sketch, digest: Digest = NO_DIGEST) -> dict[str, str]:
        """The new client's id, and the only copy of its token."""
        client, token = secrets.token_hex(8), secrets.token_urlsafe(32)
        with self._connect() as db:
            db.execute(
                "INSERT INTO clients (id, token_hash, texts, words, model, digest, sketch) VALUES (?,?,?,?,?,?,?)",
                (client, _hash(token), *_columns(sketch, digest)),
            )
        return {"id": client, "token": token}

    def find(self, token: str) -> tuple[str, Digest] | None:
        with self._connect() as db:
            row = db.execute("SELECT id, model, digest FROM clients WHERE token_hash = ?", (_hash(token),)).fetchone()
        return row and (row[0], Digest(*row[1:]))

    def sketch(self, client: str) -> Sketch | None:
        with self._connect() as db:
            row = db.execute("SELECT sketch FROM clients WHERE id = ?", (client,)).fetchone()
        return row and Sketch.model_validate_json(zlib.decompress(row[0]))

    def sketch_size(self, client: str) -> int:
        """Estimates the bytes of the sketch's JSON. SQLite gives a blob's length without reading it."""
        with self._connect() as db:
            row = db.execute("SELECT length(sketch) FROM clients WHERE id = ?", (client,)).fetchone()
        return _COMPRESSION_RATIO * row[0] if row else 0

    def update_digest(self, client: str, old: Digest, new: Digest) -> None:
        """Stores a recomputed digest, unless the sketch was replaced since `old` was read."""
        with self._connect() as db:
            db.execute(
                "UPDATE clients SET model = ?, digest = ? WHERE id = ? AND model IS ?", (*new, client, old.model)
            )

    def replace(self, client: str, sketch: Sketch, digest: Digest) -> bool:
        changes = "texts = ?, words = ?, model = ?, digest = ?, sketch = ?"
        return self._changes(f"UPDATE clients SET {changes} WHERE id = ?", *_columns(sketch, digest), client)

    def rotate(self, client: str) -> str | None:
        token = secrets.token_urlsafe(32)
        return token if self._changes("UPDATE clients SET token_hash = ? WHERE id = ?", _hash(token), client) else None

    def remove(self, client: str) -> bool:
        return self._changes("DELETE FROM clients WHERE id = ?", client)

    def _changes(self, statement: str, *values: Any) -> bool:
        """Returns whether the client exists. Its old bytes stay on the disk until `scrub` succeeds."""
        with self._connect() as db:
            return bool(db.execute(statement, values).rowcount)

    def scrub(self, timeout: float = _SCRUB_SECONDS) -> bool:
        """Checkpoints and truncates the log, which overwrites deleted data. Returns False if a reader blocks that."""
        deadline = time.monotonic() + timeout
        with self._connect(timeout) as db:
            # SQLite's busy timeout covers readers, but not another connection's checkpoint, so retry.
            while is_busy := db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.01)
        return not is_busy

    def back_up(self, copy: Path, force: bool = False) -> None:
        """Writes a consistent snapshot of the database, atomically."""
        database = os.path.realpath(self._path)
        if os.path.realpath(copy) in (f"{database}-wal", f"{database}-shm", f"{database}-journal"):
            raise InputError(f"this would overwrite {copy}, which is part of the database")
        outputs.require_writable(copy, [self._path], force)
        with outputs.replacing(copy) as draft, self._connect() as db:
            draft.touch(0o600)
            db.execute("VACUUM INTO ?", (str(draft.resolve()),))

    def count(self) -> int:
        with self._connect() as db:
            return db.execute("SELECT count(*) FROM clients").fetchone()[0]

    def listing(self) -> list[dict[str, Any]]:
        names = ("id", "created", "texts", "words")
        with self._connect() as db:
            return [
                dict(zip(names, row)) for row in db.execute(f"SELECT {', '.join(names)} FROM clients ORDER BY rowid")
            ]
