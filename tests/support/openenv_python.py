"""Running Python with OpenEnv's own clients, offline and with their telemetry off."""

import os
import subprocess

from tests.support.environments import python_environment
from tests.support.suites import TOKEN

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


def run_with_openenv(*arguments):
    """The lines that it printed."""
    done = subprocess.run(
        [python_environment("openenv==0.10.0") / "python", "-P", *arguments],
        env={**os.environ, **_QUIET, "NO_PROXY": "127.0.0.1", "STATEWARD_TOKEN": TOKEN},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
