"""Scripts in an interpreter of their own, where a crash or a hang fails only one test."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run(script, **environment):
    """What the script prints. It must succeed, and report no error on the way."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        timeout=240,
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
