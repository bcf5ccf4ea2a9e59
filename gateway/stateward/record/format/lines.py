"""The one shape of line that journals, the chain and every other file of the record share.

    {"hash":"…","signature":"…","n":0,"time":"…","key":"…","entry":{…}}

`hash` is the SHA-256 of the hash before and of this line from `"n"` on. Only a signed line has `signature` and `key`.
An erased line keeps its `hash` and has another entry, which its signature vouches for.
docs/reference/records/record-format.md is the specification.
"""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import BinaryIO, TypeVar

import msgspec

from stateward.record.format import json
from stateward.record.format.keys import Signer, is_signed
from stateward_checks.model.errors import EvaluationError

_T = TypeVar("_T")

ERASED = re.compile(r"\[erased:[0-9a-f]{8}\]")
"""What stands in the place of an erased value."""

_BLOCK = 8192
_HEAD = re.compile(
    rb'\{"hash":"([0-9a-f]{64})",(?:"signature":"([0-9a-f]{128})",)?'
    rb'("n":(0|[1-9][0-9]{0,17}),"time":"([0-9T:.Z+-]{20,32})",(?:"key":"([0-9a-f]{64})",("erased":true,)?)?"entry":)'
    rb'(?=\{"kind":"([a-z_]+)")'
)


class DamageError(EvaluationError):
    """A file of the record differs from what was written."""

    def __init__(self, where: object, entry: int | None, problem: str) -> None:
        super().__init__(f"{where}: {problem}" if entry is None else f"{where}, entry {entry}: {problem}")
        self.entry = entry


class TornError(DamageError):
    """The last line is incomplete. In an open file, that means a write in progress or a crash."""


class Tip(msgspec.Struct, frozen=True, gc=False):
    """The end of a file: its number of lines, and the hash of the last."""

    lines: int
    hash: bytes


@dataclass(slots=True)
class Line:
    raw: bytes
    hash: bytes
    signature: bytes | None
    number: int
    time_text: bytes
    key: bytes | None
    kind: bytes
    hashed_from: int
    entry_from: int
    is_erased: bool = False

    @property
    def tip(self) -> Tip:
        return Tip(self.number + 1, self.hash)

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.time_text.decode())

    def follows(self, previous: bytes) -> bool:
        body = self.raw[self.hashed_from : -1]
        if self.is_erased:
            return is_signed(self.key or b"", _erased_digest(previous, self.hash, body), self.signature or b"")
        return sha256(previous + body).hexdigest().encode() == self.hash

    def read(self, decoder: msgspec.json.Decoder[_T], where: object) -> tuple[datetime, _T]:
        try:
            return self.time, json.decode(self.raw[self.entry_from : -2], decoder)
        except ValueError as error:
            raise DamageError(where, self.number, f"it cannot be read by this version ({error})") from error


def compose(tip: Tip, time: datetime, entry: bytes, signer: Signer | None = None) -> tuple[bytes, Tip]:
    """Return the line that follows `tip`, and the new tip."""
    key = b'"key":"%b",' % signer.public if signer else b""
    body = b'"n":%d,"time":%b,%b"entry":%b}' % (tip.lines, msgspec.json.encode(time), key, entry)
    digest = sha256(tip.hash + body).hexdigest().encode()
    signature = b'"signature":"%b",' % signer.sign(digest) if signer else b""
    return b'{"hash":"%b",%b%b\n' % (digest, signature, body), Tip(tip.lines + 1, digest)


def salted(entry: bytes) -> bytes:
    """Add a random member. Erasure drops it, so that the line's hash cannot confirm a guess at what was erased."""
    return b'%b,"salt":"%b"}' % (entry[:-1], secrets.token_hex(16).encode())


def compose_erased(line: Line, previous: bytes, entry: bytes, signer: Signer) -> bytes:
    """Return the line with another entry. It keeps its hash, so later lines, pins and heads still hold."""
    body = b'"n":%d,"time":"%b","key":"%b","erased":true,' % (line.number, line.time_text, signer.public)
    body += b'"entry":%b}' % entry
    signature = signer.sign(_erased_digest(previous, line.hash, body))
    return b'{"hash":"%b","signature":"%b",%b\n' % (line.hash, signature, body)


def _erased_digest(previous: bytes, kept: bytes, body: bytes) -> bytes:
    return sha256(previous + kept + body).hexdigest().encode()


def split(raw: bytes) -> Line | None:
    """Parse a complete line without verifying it. Return None if it is malformed."""
    head = _HEAD.match(raw)
    if head is None or not raw.endswith(b"}\n") or (head[2] is None) != (head[6] is None):
        return None
    return Line(
        raw, head[1], head[2], int(head[4]), head[5], head[6], head[8], head.start(3), head.end(), bool(head[7])
    )


def follow(raw_lines: Iterable[bytes], tip: Tip, where: object) -> Iterator[Line]:
    """Yield the lines after `tip`, verifying each hash. Raises `DamageError` at the first bad one."""
    expected = tip.lines
    previous = tip.hash
    for raw in raw_lines:
        line = split(raw)
        if line is None:
            if not raw.endswith(b"\n"):
                raise TornError(where, expected, "it is cut short")
            raise DamageError(where, expected, "it was edited: it does not have the shape of an entry")
        if line.number != expected:
            problem = f"it was removed, moved or renumbered: entry {line.number} is in its place"
            raise DamageError(where, expected, problem)
        if not line.follows(previous):
            problem = "its erasure's signature is not valid" if line.is_erased else "its hash does not match"
            raise DamageError(where, expected, f"it was edited: {problem}")
        yield line
        expected += 1
        previous = line.hash


def backwards(stream: BinaryIO) -> Iterator[bytes]:
    """Yield a file's lines from last to first, reading only as much as is consumed."""
    position = stream.seek(0, os.SEEK_END)
    pending = b""
    while position:
        size = min(position, max(_BLOCK, len(pending)))
        position = stream.seek(position - size)
        pending = stream.read(size) + pending
        end = len(pending)
        while start := pending.rfind(b"\n", 0, end - 1) + 1:
            yield pending[start:end]
            end = start
        pending = pending[:end]
    if pending:
        yield pending


def write_whole(descriptor: int, data: bytes, size: int) -> None:
    """Append all of `data` to a file of `size` bytes, or else none of it."""
    try:
        written = os.write(descriptor, data)
        while written < len(data):
            written += os.write(descriptor, memoryview(data)[written:])
    except BaseException:
        os.ftruncate(descriptor, size)
        raise


def drop_torn_line(stream: BinaryIO) -> tuple[Line | None, int, bool]:
    """Truncate an incomplete last line. Return the last line, the bytes dropped, and if any remain."""
    lines = backwards(stream)
    last, dropped = next(lines, b""), 0
    if last and not last.endswith(b"\n"):
        last, dropped = next(lines, b""), len(last)
        stream.truncate(stream.seek(0, os.SEEK_END) - dropped)
    return split(last), dropped, bool(last)
