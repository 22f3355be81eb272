"""Each recipe is a program that passes its own check, and prints what its page shows."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RECIPES = sorted(ROOT.glob("docs/recipes/*.md"))


def blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```$"
    return "".join(re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL))


def needs(page):
    """The packages that a page imports, and those that it says to install."""
    imported = re.findall(r"^(?:import|from) (\w+)", blocks(page, "python"), re.MULTILINE)
    command = re.search(r"`pip install ([^`]*)`", page.read_text("utf-8"))[1]
    named = [re.search(r"[\w-]+", word)[0] for word in command.split()]
    return imported + [{"scikit-learn": "sklearn", "pillow": "PIL"}.get(n, n) for n in named]


def in_its_tier(page):
    """scanpy is none of the peers: `.ci/scanpy` installs it apart from them."""
    tier = pytest.mark.slow if "scanpy" in needs(page) else pytest.mark.thorough
    return pytest.param(page, marks=tier, id=page.stem)


@pytest.mark.parametrize("page", [in_its_tier(page) for page in RECIPES])
def test_recipes(page):
    for package in needs(page):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    program = blocks(page, "python")
    assert "assert" in program
    # A process of its own shows that the page stands alone.
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == blocks(page, "text").split()
