import gc
import logging

import pytest

from tests.gateway.relay.rig import open_rig


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def rig(tmp_path, caplog):
    """An exception that only a log would show fails the test."""
    async with open_rig(tmp_path) as rig:
        yield rig
    gc.collect(1)
    records = [*caplog.get_records("call"), *caplog.records]
    loggers = ("uvicorn", "asyncio", "stateward.relay")
    ours = [each for each in records if each.levelno >= logging.ERROR and each.name.startswith(loggers)]
    assert not ours, [(each.getMessage(), each.exc_info) for each in ours]
