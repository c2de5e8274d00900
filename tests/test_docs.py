"""Every Python block of the README and the docs runs, each page in one namespace."""

import functools
import re
import subprocess
import sys
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import fbls_jax as fb
from tests.problem import assert_same_bits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_blocks(name, blocks, given=()):
    namespace = dict(given, __name__="__main__")
    for number, block in enumerate(blocks, 1):
        if "import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
        exec(compile(block, f"{name}, block {number}", "exec"), namespace)
    return namespace


@functools.cache
def recipes_setup():
    """The first block of recipes.md, run once so that the recipes share its compiled step."""
    return run_blocks("set-up", BLOCK.findall(RECIPES.read_text())[:1])


@functools.cache
def run_page(page):
    blocks = BLOCK.findall(page.read_text())
    if page == RECIPES:
        return run_blocks(f"{page.name} after its set-up", blocks[1:], recipes_setup())
    return run_blocks(page.name, blocks, recipes_setup() if page.parent.name == "recipes" else ())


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


class TestFloat16Recipe:
    @pytest.fixture
    def recipe(self):
        return types.SimpleNamespace(**run_page(ROOT / "docs" / "recipes" / "precision.md"))

    def run(self, recipe, params, y, scales):
        state = recipe.tx.init(params)
        for scale in scales:
            scaler = recipe.DynamicScale(scale=jnp.float32(scale))
            params, state, scaler, _ = recipe.float16_step(params, state, scaler, recipe.x, y)
        return params, state, scaler

    def test_the_scale_saves_a_gradient_that_underflows_in_the_heads(self, recipe):
        params, y = {**recipe.params, "heads": recipe.params["heads"] / 2**16}, 0 * recipe.y
        unscaled, _, _ = self.run(recipe, params, y, [1])
        assert_same_bits(unscaled["encoder"], params["encoder"])

        _, state, _ = self.run(recipe, params, y, [2**24])
        _, exact, _ = jax.jit(recipe.step)(params, recipe.tx.init(params), recipe.x, y)
        for name in "gradient_norms", "stationarity":
            chex.assert_trees_all_close(
                *(fb.diagnostics(s)[name] for s in (state, exact)), rtol=0.01
            )

    def test_the_scale_saves_a_gradient_that_underflows_in_the_encoder(self, recipe):
        batch = jnp.zeros_like(recipe.x).at[0, 0].set(2.0**-24), recipe.y
        start = jax.jit(recipe.step)(recipe.params, recipe.tx.init(recipe.params), *batch)[:2]
        _, exact, _ = jax.jit(recipe.step)(*start, *batch)
        unscaled, scaled = (
            recipe.float16_step(*start, recipe.DynamicScale(scale=jnp.float32(scale)), *batch)[1]
            for scale in (1, 2**14)
        )
        assert fb.diagnostics(unscaled)["stationarity"] == 0
        momenta = (optax.tree.get(state, "mu")["encoder"] for state in (scaled, exact))
        chex.assert_trees_all_close(*map(jnp.linalg.norm, momenta), rtol=0.01)

    def test_an_overflow_skips_the_step_and_lowers_the_scale(self, recipe):
        params, state, _ = self.run(recipe, recipe.params, recipe.y, [2**10] * 3)
        after, later, scaler = self.run(recipe, recipe.params, recipe.y, [2**10] * 3 + [2**24])
        assert_same_bits((after, later.optimizer), (params, state.optimizer))
        assert_same_bits(*(s.unpacked().weighting.history for s in (later, state)))
        assert scaler.scale == 2**23

    def test_a_change_of_scale_leaves_the_statistics_alone(self, recipe):
        steady, changing = (
            self.run(recipe, recipe.params, recipe.y, [2**14, *scales])[:2]
            for scales in ([2**10] * 6, [2**12, 2**6] * 3)
        )
        chex.assert_trees_all_close(changing, steady, rtol=0.01, atol=1e-4)
