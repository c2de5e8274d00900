"""Every Python block of the README and the docs runs, each page in one namespace."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_blocks(name, blocks, given=()):
    namespace = dict(given, __name__="__main__")
    for number, block in enumerate(blocks, 1):
        if "import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
        exec(compile(block, f"{name}, block {number}", "exec"), namespace)
    return namespace


@functools.cache
def recipes_setup(page):
    """The first block of recipes.md, run once so that the recipes share its compiled step."""
    return run_blocks("set-up", BLOCK.findall(page.read_text())[:1])


@functools.cache
def run_page(page):
    blocks = BLOCK.findall(page.read_text())
    if page.name == "recipes.md":
        return run_blocks(f"{page.name} after its set-up", blocks[1:], recipes_setup(page))
    in_recipes = page.parent.name == "recipes"
    given = recipes_setup(page.parents[1] / "recipes.md") if in_recipes else ()
    return run_blocks(page.name, blocks, given)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_package_root_imports_no_flax():
    code = "import sys, fbls_jax; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
