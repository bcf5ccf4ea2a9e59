"""The home's chain. It pins every opening, seal and addition, so a missing record is detected."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import BinaryIO

import msgspec

from stateward.record.format import json, lines
from stateward.record.format.keys import Keys, Signer
from stateward.record.format.layout import Layout, Name, open_private, write_private
from stateward.record.format.lines import DamageError, Tip
from stateward.record.format.signed_entries import Link, Mended, Pinned
from stateward_adapters.disk import sync

CHAIN = "the chain"
START = Tip(0, b"chain")
LINKS: msgspec.json.Decoder[Link] = msgspec.json.Decoder(Link)


class ChainEnd:
    """The end of the chain, for the one writer that holds its lock."""

    def __init__(self, stream: BinaryIO, signer: Signer, chain: "Chain") -> None:
        self._stream = stream
        self.signer = signer
        self._chain = chain
        last, dropped, has_lines = lines.drop_torn_line(stream)
        if last is None and has_lines:
            problem = "its last line is damaged, so nothing can follow it; restore the file, or use a new home"
            raise DamageError(chain.layout.chain, None, problem)
        self.tip = last.tip if last else START
        self.size = stream.seek(0, os.SEEK_END)
        if dropped:
            self.append(Mended(dropped))

    def append(self, link: Link) -> None:
        raw, tip = lines.compose(self.tip, self._chain.clock(), json.encode(link), self.signer)
        lines.write_whole(self._stream.fileno(), raw, self.size)
        self.tip = tip
        self.size += len(raw)

    def pin(self, name: Name, tip: Tip, kind: str, run: str | None = None) -> None:
        self.append(Pinned(name.part, name.id, tip.lines - 1, kind, tip.hash.decode(), run))

    def mark(self, name: Name) -> None:
        """Write a file's marker before changing the file, so that recovery finds it after a crash."""
        write_private(self._chain.layout.marker(name), b"%d" % self.size)


class Chain:
    def __init__(self, layout: Layout, keys: Keys, clock: Callable[[], datetime]) -> None:
        self.layout, self.keys, self.clock = layout, keys, clock

    @contextlib.contextmanager
    def writing(self, signer: Signer | None = None) -> Iterator[ChainEnd]:
        """Take the exclusive lock, across threads and processes. Opening a trial waits for it."""
        if signer is None and not self.layout.chain.exists():
            _ = self.keys.signer  # This creates the home, and a bad key leaves no empty chain.
        with os.fdopen(open_private(self.layout.chain, os.O_RDWR | os.O_APPEND), "r+b", buffering=0) as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            try:
                # Chosen under the lock, since a rotation holds it too.
                yield ChainEnd(stream, signer or self.keys.signer, self)
            finally:
                # A child that was forked meanwhile shares the lock, and would outlast our close.
                fcntl.flock(stream, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def read_lock(self) -> Iterator[int]:
        """Block writers, and yield the chain's size. Needs no write permission."""
        if not self.layout.chain.exists():
            yield 0
            return
        with self.layout.chain.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH)
            try:
                yield os.fstat(stream.fileno()).st_size
            finally:
                fcntl.flock(stream, fcntl.LOCK_UN)

    def size(self) -> int:
        """Return the size at a moment when no line is half written."""
        with self.read_lock() as size:
            return size

    def head(self) -> str | None:
        """Return the hash of the last whole line, once that is on disk. A power cut then cannot lose it."""
        with self.read_lock() as size:
            if not size:
                return None
            with self.layout.chain.open("rb") as stream:
                last = next((raw for raw in lines.backwards(stream) if raw.endswith(b"\n")), b"")
        line = lines.split(last)
        if line is None:
            raise DamageError(CHAIN, None, "its last line is damaged; run `stateward verify`")
        self.sync()
        return line.hash.decode()

    def sync(self) -> None:
        sync(self.layout.chain)

    def raw_lines(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the lines between two offsets, unverified."""
        if start < end:
            with self.layout.chain.open("rb") as stream:
                stream.seek(start)
                while start < end and (raw := stream.readline(end - start)):
                    start += len(raw)
                    yield raw

    def links(self, start: int, end: int, containing: bytes = b"") -> Iterator[tuple[datetime, Link]]:
        for raw in self.raw_lines(start, end):
            if containing in raw and raw.endswith(b"\n"):
                yield _decode(raw)

    def mentions(self, text: str) -> Iterator[tuple[datetime, Link]]:
        """Yield the links that contain an id or a hash, without decoding the others."""
        return self.links(0, self.size(), f'"{text}"'.encode())

    def newest_first(self, is_wanted: Callable[[bytes], bool] = lambda _: True) -> Iterator[Link]:
        with contextlib.suppress(FileNotFoundError), self.layout.chain.open("rb") as stream:
            for raw in lines.backwards(stream):
                if raw.endswith(b"\n") and is_wanted(raw):
                    yield _decode(raw)[1]


def _decode(raw: bytes) -> tuple[datetime, Link]:
    line = lines.split(raw)
    if line is None:
        raise DamageError(CHAIN, None, "a line was edited; `stateward verify` says which")
    return line.read(LINKS, CHAIN)
