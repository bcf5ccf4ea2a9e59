"""Refusing a rewritten file. With new hashes and a new signature it reads well, and only the chain tells it apart."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from stateward.record.format import lines
from stateward.record.format.layout import Name
from stateward.record.format.lines import DamageError
from stateward.record.format.signed_entries import Pinned
from stateward.record.storage.chain import Chain

_ID = re.compile(rb'"id":"([\w-]+)"')


class Pins:
    """What the chain pins of some runs and trials. The chain's own lines are left to `verify`."""

    def __init__(self, chain: Chain, ids: Iterable[str]) -> None:
        self._chain = chain
        self._trusted = chain.keys.published()
        self._pins = _read(chain, ids)

    def check(self, name: Name) -> None:
        """Raise `DamageError` unless the file is the one that the chain pins, and a key of this home signed it."""
        with contextlib.suppress(DamageError):
            self._compare(name, self._pins[name])
            return
        # The file may just have grown since the chain was read. Check again with writers blocked.
        with self._chain.read_lock():
            self._trusted = self._chain.keys.published()
            self._compare(name, _read(self._chain, [name.id])[name])

    def _compare(self, name: Name, pins: Sequence[Pinned]) -> None:
        # A seal's hash covers the first entry too, which a power cut may have lost.
        seals = [pin for pin in pins if pin.of == "sealed"]
        waiting = {(pin.entry, pin.hash.encode()) for pin in seals or pins}
        last_pinned = max((entry for entry, _ in waiting), default=-1)
        is_open = not seals and self._chain.layout.marker(name).exists()
        with contextlib.suppress(FileNotFoundError), self._chain.layout.file(name).open("rb") as stream:
            for line in filter(None, map(lines.split, stream)):
                if line.key is not None and line.key not in self._trusted:
                    raise DamageError(name, line.number, "it is signed by a key that is not trusted")
                if not waiting and line.number > last_pinned and not is_open:
                    raise DamageError(name, line.number, "the chain does not list it")
                waiting.discard((line.number, line.hash))
        if waiting:
            raise DamageError(name, min(waiting)[0], "it is gone or was rewritten: the chain has another hash")


def _read(chain: Chain, ids: Iterable[str]) -> defaultdict[Name, list[Pinned]]:
    """Read back only as far as the last opening, so that a recent record costs little in a large home."""
    pins: defaultdict[Name, list[Pinned]] = defaultdict(list)
    unopened = {each.encode() for each in ids}

    def is_wanted(raw: bytes) -> bool:
        found = _ID.search(raw)
        return found is not None and found[1] in unopened

    for link in chain.newest_first(is_wanted):
        if isinstance(link, Pinned):
            pins[link.name].append(link)
            if link.of in ("opened", "planned"):
                unopened.discard(link.id.encode())
            if not unopened:
                break
    return pins
