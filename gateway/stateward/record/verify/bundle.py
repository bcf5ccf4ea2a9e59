"""A run, a trial or a span of time in one file that verifies offline: a header, chain lines, then each file.

Every line in it is already signed, or hashed into one that is, so writing a bundle needs no private key.
"""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from stateward.record.format import json, lines
from stateward.record.format.layout import Layout, Name, is_id, open_private
from stateward.record.format.lines import DamageError, Tip
from stateward.record.format.signed_entries import Exported, Link, Pinned
from stateward.record.home import Home, Kind, main_file
from stateward.record.storage.chain import CHAIN, LINKS, START
from stateward.record.verify.inspector import Inspector, Pin, Verification
from stateward.record.verify.span import SpanFiles, files_of
from stateward.record.verify.verify import check_file
from stateward_checks.model.errors import SuiteError

_HEADER = b'{"bundle":1,"of":"%b","id":"%b","from":%d,"previous":"%b","head":"%b"}\n'
_HEADER_SHAPE = re.compile(
    rb'\{"bundle":1,"of":"(run|trial)","id":"([\w-]+)","from":(0|[1-9]\d{0,17}),"previous":"(\w+)","head":"(\w+)"\}\n'
)
_START = b'{"bundle":'
_PACK_START = b'{"bundle":1,"of":"span","exported":'
_SECTION_START = b'{"file":'
_JOURNAL_TITLE = re.compile(rb'\{"file":"journal","id":"([\w-]+)"\}\n')
_BUNDLE = "the bundle"


def write_bundle(home: Home, kind: Kind, id_: str, out: BinaryIO) -> None:
    size = home.chain.size()
    start, before, head = _segment(home, main_file(kind, id_), size)
    members = _members(kind, id_, (link for _, link in home.chain.links(start, size)))
    for name, pins in members.items():
        if name.part == "journal" and len(pins) < 2 and home.layout.marker(name).exists():
            raise SuiteError(f"{name} is still open; a bundle holds only sealed trials")
    out.write(_HEADER % (kind.encode(), id_.encode(), before.lines, before.hash, head))
    out.writelines(home.chain.raw_lines(start, size))
    _write_files(home, members, out)


def write_pack(home: Home, span: Exported, size: int, files: SpanFiles, out: BinaryIO) -> None:
    """The chain's first `size` bytes must end in `span`. All are needed: a trial may have opened long before."""
    out.write(_pack_header(span))
    out.writelines(home.chain.raw_lines(0, size))
    _write_files(home, files.members, out)


def _pack_header(span: Exported) -> bytes:
    return b"%b%b}\n" % (_PACK_START, json.encode(span))


def _write_files(home: Home, members: dict[Name, list[Pin]], out: BinaryIO) -> None:
    for name, pins in members.items():
        with contextlib.suppress(FileNotFoundError), home.layout.file(name).open("rb") as stream:
            out.write(_title(name))
            # What was added after the chain was read is not pinned in this segment.
            out.writelines(stream if name.part == "journal" else itertools.islice(stream, max(pins).entry + 1))


def verify_bundle(file: Path, trusted: Collection[bytes] | None = None, head: str | None = None) -> Verification:
    """Verify a bundle. With no `trusted` keys, this only shows that it matches its own keys."""
    report = _verify_bundle(file, trusted, head)
    if head is None and report.intact:
        report.notes.append(
            "not checked: whether its key has been retired, which a bundle need not show; "
            "give --head with its head as the home's own `verify` or anchor gave it, "
            "or make sure that --key holds only the current key"
        )
    return report


def _verify_bundle(file: Path, trusted: Collection[bytes] | None, head: str | None) -> Verification:
    with file.open("rb") as stream:
        first = stream.readline(1000)
        span = _span_in(first)
        if span is not None:
            return _verify_pack(span, _Sections(stream), Inspector(trusted, wanted_head=head))
        header = _HEADER_SHAPE.fullmatch(first)
        if header is None:
            return Verification([f"{_BUNDLE}: its first line is damaged, or {file} is not a Stateward bundle"])
        kind: Kind = "run" if header[1] == b"run" else "trial"
        id_ = header[2].decode()
        inspector = Inspector(trusted, Tip(int(header[3]), header[4]), head)
        sections = _Sections(stream)
        members = _members(kind, id_, _opening_first(inspector, sections.body(), main_file(kind, id_)))
        if inspector.tip.hash != header[5]:
            inspector.report.add(f"{CHAIN}: it does not end at the head that the bundle's first line names")
        _check_members(inspector, sections, members)
    return inspector.finish()


def unpack_journals(file: Path, layout: Layout) -> list[str]:
    """Write a bundle's journals, unverified, where a home would keep them. Return their trials' ids."""
    trial_ids: dict[str, None] = {}
    with file.open("rb") as stream:
        if not stream.readline(1000).startswith(_START):
            raise SuiteError(f"{file} is not a bundle; `stateward export` writes one")
        sections = _Sections(stream)
        deque(sections.body(), maxlen=0)
        while sections.title:
            title = _JOURNAL_TITLE.fullmatch(sections.title)
            trial_id = title[1].decode() if title else ""
            if not is_id(trial_id) or trial_id in trial_ids:
                deque(sections.body(), maxlen=0)
                continue
            trial_ids[trial_id] = None
            with os.fdopen(open_private(layout.file(Name("journal", trial_id)), os.O_WRONLY), "wb") as copy:
                copy.writelines(sections.body())
    return list(trial_ids)


def verify_in_place(home: Home, kind: Kind, id_: str) -> Verification:
    """Verify a run or a trial in the home, without bundling it. Open trials are not damage."""
    size = home.chain.size()
    try:
        start, before, _ = _segment(home, main_file(kind, id_), size)
    except DamageError as damage:
        return Verification([str(damage)])
    inspector = Inspector(home.keys.published(), before)
    members = _members(kind, id_, inspector.links(home.chain.raw_lines(start, size)))
    for name in list(members):
        with contextlib.suppress(DamageError):
            check_file(home, inspector, name, members[name])
            continue
        # The file may just have grown since the chain was read. Check again with writers blocked.
        with home.chain.read_lock() as now:
            for link in inspector.links(home.chain.raw_lines(size, now)):
                if isinstance(link, Pinned) and link.name in members:
                    members[link.name].append(Pin.of(link))
            size = now
            try:
                check_file(home, inspector, name, members[name])
            except DamageError as damage:
                inspector.report.add(damage)
    return inspector.finish()


def _span_in(header: bytes) -> Exported | None:
    try:
        span = json.decode(header[len(_PACK_START) : -2], LINKS)
    except ValueError:
        return None
    if not isinstance(span, Exported) or header != _pack_header(span):
        return None
    return span if all(time is None or time.tzinfo for time in (span.since, span.until)) else None


def _verify_pack(span: Exported, sections: "_Sections", inspector: Inspector) -> Verification:
    report = inspector.report
    last = None

    def timed_links() -> Iterator[tuple[datetime, Link]]:
        nonlocal last
        for link in inspector.links(sections.body()):
            assert report.head_time is not None
            last = link
            yield report.head_time.astimezone(UTC), link

    files = files_of(span, timed_links())
    if last != span:
        report.add(f"{CHAIN}: it does not end in the signed line for this span: it was cut, or the span was edited")
    report.since, report.until, report.pruned = span.since, span.until, files.pruned
    _check_members(inspector, sections, files.members)
    return inspector.finish()


def _title(name: Name) -> bytes:
    return b'{"file":"%b","id":"%b"}\n' % (name.part.encode(), name.id.encode())


class _Sections:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.title = b""

    def body(self) -> Iterator[bytes]:
        """Yield the lines up to the next section title, and store that in `title`."""
        self.title = b""
        for raw in self._stream:
            if raw.startswith(_SECTION_START):
                self.title = raw
                return
            yield raw


def _check_members(inspector: Inspector, sections: _Sections, members: dict[Name, list[Pin]]) -> None:
    report = inspector.report
    expected = {_title(name): (position, name) for position, name in enumerate(members)}
    reached = -1
    while sections.title:
        position, name = expected.pop(sections.title, (reached, None))
        body = sections.body()
        try:
            if name is None:
                raise DamageError(_BUNDLE, None, f"the chain does not list {sections.title[:120].strip()!r} here")
            if position < reached:
                report.add(f"{name}: it was moved within the bundle")
            last = inspector.file(body, name, members[name], is_open=False)
            report.count(name, last)
            if name.part == "run" and last is not None and last.kind not in (b"closed", b"gated"):
                report.notes.append(f"{name} had not ended at this head, so it may have later trials")
        except DamageError as damage:
            report.add(damage)
        reached = max(reached, position)
        for _ in body:
            pass
    for _, name in expected.values():
        report.add(f"{name}: it was deleted: the chain lists it, and the bundle does not hold it")


def _opening_first(inspector: Inspector, raw_lines: Iterable[bytes], first: Name) -> Iterator[Link]:
    """Yield the links, checking that the first opens the subject: a later start could omit trials."""
    links = inspector.links(raw_lines)
    link = next(links, None)
    if not (isinstance(link, Pinned) and link.name == first and link.entry == 0):
        inspector.report.add(f"{CHAIN}: it does not begin with the opening of {first}")
    if link is not None:
        yield link
    yield from links


def _members(kind: Kind, id_: str, links: Iterable[Link]) -> dict[Name, list[Pin]]:
    """Return the files that a bundle must hold, in the order in which the chain first names them."""
    members: dict[Name, list[Pin]] = {}
    trials = {id_} if kind == "trial" else set()
    for link in links:
        if isinstance(link, Pinned):
            if kind == "run" and link.run == id_:
                trials.add(link.id)
            if link.name == main_file(kind, id_) or (link.part != "run" and link.id in trials):
                members.setdefault(link.name, []).append(Pin.of(link))
    return members


def _segment(home: Home, first: Name, size: int) -> tuple[int, Tip, bytes]:
    """Return the offset of the link that opens the subject, the tip before it, and the head."""
    wanted = b'"part":"%b","id":"%b"' % (first.part.encode(), first.id.encode())
    offset, previous, last = 0, b"", b""
    start = None
    for last in home.chain.raw_lines(0, size):
        if start is None and wanted in last:
            start = offset
        elif start is None:
            offset, previous = offset + len(last), last
    before, head = lines.split(previous), lines.split(last)
    if start is None or head is None or (previous and before is None):
        raise DamageError(CHAIN, None, f"it is damaged, or does not list {first}; run `stateward verify`")
    return start, before.tip if before else START, head.hash
