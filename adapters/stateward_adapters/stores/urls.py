"""Reading a store's URL. Loading a suite and opening a store must take it to mean the same."""

import os
import re
from pathlib import Path
from urllib.parse import unquote


def engine_of(url: str) -> str:
    """The scheme without its driver: `postgresql` for `postgresql+psycopg://`."""
    return re.split(r"[+:]", url, maxsplit=1)[0].lower()


def sqlite_file(url: str, folder: Path) -> Path | None:
    """None for `sqlite://` and `:memory:`, which name no file."""
    written = url.partition("?")[0].partition(":///")[2].removeprefix("file:")
    if written in ("", ":memory:"):
        return None
    return Path(os.path.realpath(folder / (written if os.path.lexists(folder / written) else unquote(written))))
