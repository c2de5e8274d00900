"""The direction of `fbls`: Adam, made aware that weights are matrices."""

import functools
import itertools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._cycle import periodic
from fbls_jax._base._matrices import Layout, layouts, on_any_mesh
from fbls_jax._base._programs import uses
from fbls_jax._base._trees import load_rows, once, store_rows, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.transforms._eigenbasis import Sides, init_sides, refresh, rotate, rotate_back
from fbls_jax.transforms._orthogonal import orthogonalize
from fbls_jax.transforms._traits import Traits, first_traits, noise_floor, revise

_EPS = 1e-32  # Under the root. Far below Adam's usual, as the heads keep their losses' units.


class ScaleByMatrixAdamState(NamedTuple):
    """State of `scale_by_matrix_adam`.

    Attributes:
        count: the steps so far.
        mu: the mean gradient, in the eigenbasis where there is one.
        nu: the mean squared gradient, likewise.
        traits: the `Traits` of each leaf. Up to 40 rows are stacked, and more are a list.
        sides: the eigenbases of the matrices, by the position of the leaf.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    traits: jax.Array | list[jax.Array]
    sides: dict[str, Sides]


@jax.jit
def _adam(g: jax.Array, m: jax.Array, v: jax.Array, fast: Any, slow: Any, eps: Any) -> Any:
    """Nesterov's step, and the new moments."""
    fast, slow, eps = (jnp.asarray(x, v.real.dtype) for x in (fast, slow, eps))
    m = m + fast * (g - m)
    # Not g², which XLA would write to memory to share it with the gradient's norm.
    v = (slow * g * g.conj()).real + (1 - slow) * v
    return (m + fast * (g - m)) * jax.lax.rsqrt(v + eps), m, v


def _batch_sizes(updates: optax.Updates, jacobian: Jacobian | None) -> list[float]:
    """For each leaf, the rows of the batch that use it. With no Jacobian they count as many."""
    if jacobian is None:
        return [sys.maxsize] * len(jax.tree.leaves(updates))
    forward = jacobian.evaluate_whole if jacobian.latent is None else jacobian.encode
    counts = uses(forward, jacobian.params)
    # A matrix that is only looked up or added, as embeddings are, meets the whole batch.
    return _visible(updates, jacobian, [(n or max(counts)) * jacobian.psum(1) for n in counts])


def _is_mixed(layout: Layout) -> bool:
    return not layout.is_vector and not layout.is_table


def scale_by_matrix_adam(
    eigenbasis: bool | None = True,
    pretrained: bool | None = None,
    weight_dimension_numbers: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with Nesterov momentum, preconditioned across the rows and columns of shared matrices.

    Adam runs in the eigenbases of a matrix's gradient covariances, in blocks of up to 128, which
    the searching steps refresh. Where the gradient spreads over many directions, the step then
    gets equal singular values. Where it lies in a few, as for a PDE, it gets a longer momentum
    instead. Heads, vectors and long tables get Adam's step as it is. A matrix that outgrows twice
    its start, or twice a usual start, is pulled back. The extra argument `jacobian` tells which
    arrays are shared, and how large the batch is.

    Args:
        eigenbasis: `False` leaves the eigenbases out, which saves their state and their time.
        pretrained: `True` leaves out the equal singular values, and saves their time.
        weight_dimension_numbers: which axes of each kernel are its inputs and its outputs, as
            `optax.contrib.muon` takes them. By default the shapes decide.

    Returns:
        A transformation whose state is a `ScaleByMatrixAdamState`. Its updates point uphill. For a
        steady gradient their entries are of about unit size, and up to twice that in a matrix.

    References:
        Vyas et al., "SOAP: Improving and stabilizing Shampoo using Adam", 2024. Jordan et al.,
        "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def init_fn(params: optax.Params) -> ScaleByMatrixAdamState:
        params = jax.tree.map(widen, params)
        each = [
            *zip(layouts(params, weight_dimension_numbers), jax.tree.leaves(params), strict=True)
        ]
        sides = {
            str(i): init_sides(layout, x.dtype)
            for i, (layout, x) in enumerate(each)
            if eigenbasis is not False and _is_mixed(layout) and not jnp.iscomplexobj(x)
        }
        count, mu, _ = optax.scale_by_adam().init(params)
        nu = jax.tree.map(lambda x: jnp.zeros_like(x.real), params)
        traits = store_rows([first_traits(*pair) for pair in each])
        return ScaleByMatrixAdamState(count, mu, nu, traits, sides)

    def update_fn(
        updates: optax.Updates,
        state: ScaleByMatrixAdamState,
        params: optax.Params | None = None,
        *,
        jacobian: Jacobian | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByMatrixAdamState]:
        grads, structure = jax.tree.flatten(jax.tree.map(widen, updates))
        mu, nu, traits = (
            jax.tree.leaves(state.mu),
            jax.tree.leaves(state.nu),
            [Traits(*row) for row in load_rows(state.traits)],
        )
        weights = [None] * len(grads) if params is None else jax.tree.leaves(params)
        shared, shapes = _shared(updates, jacobian), layouts(updates, weight_dimension_numbers)
        sides = {key: own for key, own in state.sides.items() if shared[int(key)]}
        age, longest = state.count.astype(jnp.float32), _constants.LONG_MEMORY
        slow = jnp.minimum(1 + age, _constants.SHORT_MEMORY + _constants.MEMORY_SHARE * age)
        slow = once(1 / jnp.minimum(slow, longest))

        def fast_rate(narrowness: Any) -> jax.Array:
            memory = longest * (_constants.MOMENTUM_MEMORY / longest) ** (1 - narrowness)
            return once(1 / jnp.minimum(2 + _constants.MEMORY_SHARE * age, memory))

        steps, plain_rates = [], [fast_rate(0), fast_rate(1)]
        for i, (g, layout) in enumerate(zip(grads, shapes, strict=True)):
            own, fast = sides.get(str(i)), plain_rates[shared[i] and layout.is_vector]
            if own:
                turn, fast = functools.partial(rotate, layout), fast_rate(traits[i].narrowness)
                sides[str(i)], g = on_any_mesh(turn, own, g, slow, like=(own, g))
            u, mu[i], nu[i] = _adam(g, mu[i], nu[i], fast, slow, _EPS + traits[i].floor)
            if own:
                u = on_any_mesh(functools.partial(rotate_back, layout), own, u, like=u)
            steps.append(u)

        mixed = [i for i, layout in enumerate(shapes) if shared[i] and _is_mixed(layout)]
        found, rows = [steps[i] for i in mixed], _batch_sizes(updates, jacobian if mixed else None)
        if mixed and not pretrained:
            most_rows = [max(int(rows[i] / _constants.USES_PER_SIDE), 1) for i in mixed]
            even = functools.partial(orthogonalize, [shapes[i] for i in mixed], most_rows)
            found = on_any_mesh(even, found, [1 - traits[i].narrowness for i in mixed], like=found)
        for i, u in zip(mixed, found, strict=True):
            gain = min(max(rows[i] / _constants.SMALL_BATCH, 1) ** 0.25, _constants.LARGEST_GAIN)
            # Each block of a narrow matrix's inputs moves the same few features, so k blocks move
            # them √k times as far as one would. The inputs have at least the shorter side's blocks.
            share, narrowness = min(shapes[i].blocks[1:]) ** -0.5, traits[i].narrowness
            steps[i] = once(gain ** (1 - narrowness) * share**narrowness).astype(u.dtype) * u

        # Biases that outrun small matrices switch off whole layers of ReLUs.
        ramp = once(jnp.minimum((age + 1) / longest, 1))
        for i, (layout, x) in enumerate(zip(shapes, weights, strict=True)):
            if mixed and shared[i] and layout.is_vector:
                steps[i] *= ramp.astype(steps[i].dtype)
            if _is_mixed(layout) and x is not None:
                steps[i] += traits[i].pull.astype(steps[i].dtype) * x

        steps, mu, nu = (jax.tree.unflatten(structure, leaves) for leaves in (steps, mu, nu))
        count = optax.safe_increment(state.count)
        return steps, ScaleByMatrixAdamState(count, mu, nu, state.traits, state.sides | sides)

    def refresh_fn(
        updates: Any, state: Any, params: Any, *, jacobian: Any = None, **extra_args: Any
    ) -> ScaleByMatrixAdamState:
        grads, structure = jax.tree.flatten(updates)
        mu, nu = jax.tree.leaves(state.mu), jax.tree.leaves(state.nu)
        weights = [None] * len(grads) if params is None else jax.tree.leaves(params)
        shared, shapes = _shared(updates, jacobian), layouts(updates, weight_dimension_numbers)
        sides = {key: own for key, own in state.sides.items() if shared[int(key)]}
        floor, rows = noise_floor(list(itertools.compress(nu, shared))), []
        for i, (layout, row) in enumerate(zip(shapes, load_rows(state.traits), strict=True)):
            v, x = nu[i] if str(i) in sides else None, weights[i] if _is_mixed(layout) else None
            rows.append(revise(layout, Traits(*row), grads[i], v, x, shared[i] * floor))
        kept = sides, mu, nu
        sides, mu, nu = on_any_mesh(functools.partial(refresh, shapes), *kept, like=kept)
        mu, nu = (jax.tree.unflatten(structure, leaves) for leaves in (mu, nu))
        return ScaleByMatrixAdamState(state.count, mu, nu, store_rows(rows), state.sides | sides)

    return periodic(optax.GradientTransformationExtraArgs(init_fn, update_fn), refresh_fn)


def _shared(updates: optax.Updates, jacobian: Jacobian | None) -> list[bool]:
    """For each leaf, whether the encoder reads it."""
    if jacobian is None:
        return [True] * len(jax.tree.leaves(updates))
    return _visible(updates, jacobian, jacobian.shared)


def _visible(updates: optax.Updates, jacobian: Jacobian, facts: list[Any]) -> list[Any]:
    """Of a fact for each parameter, those that `optax.masked` has not hidden from `updates`."""
    nodes, structure = jax.tree.flatten(updates, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    if len(nodes) != len(facts):  # One node may hide a whole subtree.
        tree = jax.tree.unflatten(jax.tree.structure(jacobian.params), facts)
        facts = structure.flatten_up_to(tree)  # type: ignore[attr-defined]
    return [f for f, x in zip(facts, nodes, strict=True) if not isinstance(x, optax.MaskedNode)]
