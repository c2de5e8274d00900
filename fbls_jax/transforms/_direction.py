"""The direction of `fbls`: Adam, made aware that weights are matrices."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._matrices import is_small_network, matrix_shape, on_any_mesh
from fbls_jax._base._programs import multiplications
from fbls_jax._base._trees import once, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.search._pretrained import looks_trained
from fbls_jax.transforms._eigenbasis import Sides, init_sides, refresh, rotate, rotate_back
from fbls_jax.transforms._orthogonal import orthogonalize

_EPS = 1e-32  # Under the root. Far below Adam's usual, as the heads keep their losses' units.


class ScaleByMatrixAdamState(NamedTuple):
    """State of `scale_by_matrix_adam`.

    Attributes:
        count: the steps so far.
        mu: the mean gradient, in the eigenbasis where there is one.
        nu: the mean squared gradient, likewise.
        floor: the square of a shared gradient so small that it is only rounding.
        trained: whether the weights were trained already at `init`.
        sides: the eigenbases of the small matrices, by the position of the leaf.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    floor: jax.Array
    trained: jax.Array
    sides: dict[str, Sides]


@jax.jit
def _adam(g: jax.Array, m: jax.Array, v: jax.Array, fast: Any, slow: Any, eps: Any) -> Any:
    """Nesterov's step, and the new moments."""
    fast, slow, eps = (jnp.asarray(x, v.real.dtype) for x in (fast, slow, eps))
    m = m + fast * (g - m)
    # Not g², which XLA would write to memory to share it with the gradient's norm.
    v = (slow * g * g.conj()).real + (1 - slow) * v
    return (m + fast * (g - m)) * jax.lax.rsqrt(v + eps), m, v


def _uses_per_weight(jacobian: Jacobian | None, size: int) -> float:
    """How often the forward pass multiplies by each shared weight: about the rows of the batch."""
    if jacobian is None:
        return jnp.inf
    if jacobian.latent is None:
        count = multiplications(
            lambda p: jacobian.evaluate(p, [], jacobian.constants), jacobian.params
        )
    else:
        count = multiplications(lambda p: jacobian.encode(p)[0], jacobian.params)
    return jacobian.psum(count) / max(size, 1)


def _even_out(
    steps: list[jax.Array], shared: list[bool], jacobian: Jacobian | None, trained: jax.Array | bool
) -> list[jax.Array]:
    """Orthogonalises the shared matrices that the batch pays for, and shortens the wide others."""
    shapes = {i: sorted(matrix_shape(u.shape)[1:]) for i, u in enumerate(steps) if shared[i]}
    sides = {i: a for i, (a, b) in shapes.items() if a > 1 and b <= _constants.LONGEST_ASPECT * a}
    if not sides:
        return steps
    uses = 0 if trained is True else _uses_per_weight(jacobian, sum(steps[i].size for i in sides))
    paid = [i for i, side in sides.items() if _constants.USES_PER_SIDE * side <= uses]
    new = {i: steps[i] * min(1, _constants.PLAIN_SIDE / side) ** 0.5 for i, side in sides.items()}
    for i, even in zip(paid, orthogonalize([steps[i] for i in paid]), strict=True):
        new[i] = jnp.where(trained, new[i], even)
    return [new.get(i, u) for i, u in enumerate(steps)]


def scale_by_matrix_adam(
    eigenbasis: bool | None = None, pretrained: bool | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adam with Nesterov momentum, preconditioned across the rows and columns of shared matrices.

    For a small matrix Adam runs in the eigenbases of its gradient covariances, which the searching
    steps refresh. Then, where the batch is large enough to pay for it, the step keeps its singular
    vectors and gets equal singular values. A network of such matrices with no encoder gets a longer
    momentum in place of that. Heads and vectors get Adam's step as it is. The extra argument
    `jacobian` tells which arrays are shared, and how large the batch is.

    Args:
        eigenbasis: whether to rotate each side of up to 256. By default, a network of over 2¹⁸
            parameters rotates only the matrices in which both sides are that short.
        pretrained: trained weights are not orthogonalised, which would move them far in directions
            that the batch says little about. By default `init` judges by their singular values, and
            the orthogonal step is computed either way; `True` saves that work.

    Returns:
        A transformation whose state is a `ScaleByMatrixAdamState`. Its updates point uphill, and
        their entries are of about unit size for a steady gradient.

    References:
        Vyas et al., "SOAP: Improving and stabilizing Shampoo using Adam", 2024. Jordan et al.,
        "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def init_fn(params: optax.Params) -> ScaleByMatrixAdamState:
        params = jax.tree.map(widen, params)
        fewest = 1 if eigenbasis or is_small_network(params) else 2
        leaves = [] if eigenbasis is False else jax.tree.leaves(params)
        sides = {str(i): s for i, x in enumerate(leaves) if len(s := init_sides(x)) >= fewest}
        count, mu, _ = optax.scale_by_adam().init(params)
        nu = jax.tree.map(lambda x: jnp.zeros_like(x.real), params)
        trained = looks_trained(params) if pretrained is None else jnp.array(pretrained)
        return ScaleByMatrixAdamState(count, mu, nu, jnp.zeros((), jnp.float32), trained, sides)

    def update_fn(
        updates: optax.Updates,
        state: ScaleByMatrixAdamState,
        params: optax.Params | None = None,
        *,
        jacobian: Jacobian | None = None,
        search: bool | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByMatrixAdamState]:
        grads, structure = jax.tree.flatten(jax.tree.map(widen, updates))
        mu, nu, sides = jax.tree.leaves(state.mu), jax.tree.leaves(state.nu), dict(state.sides)
        shared = _shared(updates, jacobian)
        precise = jacobian is not None and jacobian.latent is None and _mostly_rotated(grads, sides)
        longest = _constants.PRECISE_MOMENT_MEMORY if precise else _constants.FIRST_MOMENT_MEMORY
        age = state.count.astype(jnp.float32)
        fast = once(1 / jnp.minimum(2 + _constants.MEMORY_SHARE * age, longest))
        slow = jnp.minimum(1 + age, 10 + _constants.MEMORY_SHARE * age)
        slow = once(1 / jnp.minimum(slow, _constants.SECOND_MOMENT_MEMORY))

        steps = []
        for i, g in enumerate(grads):
            own = sides.get(str(i)) if shared[i] else None
            if own:
                own, g = on_any_mesh(rotate, own, g, slow, like=(own, g))
            u, mu[i], nu[i] = _adam(g, mu[i], nu[i], fast, slow, _EPS + shared[i] * state.floor)
            if own:
                u, kept = on_any_mesh(rotate_back, own, u, like=u), (own, mu[i], nu[i])
                sides[str(i)], mu[i], nu[i] = (
                    kept if search is False else on_any_mesh(refresh, *kept, like=kept)
                )
            steps.append(u)

        if not precise:
            steps = _even_out(steps, shared, jacobian, pretrained or state.trained)

        floor = state.floor
        if search is not False and any(shared):
            means = [v.mean().astype(floor.dtype) for v in itertools.compress(nu, shared) if v.size]
            floor = _constants.NOISE_FLOOR**2 * jnp.median(jnp.stack(means))
        unflatten = functools.partial(jax.tree.unflatten, structure)
        count = optax.safe_increment(state.count)
        return unflatten(steps), ScaleByMatrixAdamState(
            count, unflatten(mu), unflatten(nu), floor, state.trained, sides
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _mostly_rotated(leaves: list[jax.Array], sides: dict[str, Sides]) -> bool:
    """Whether most of the matrices' entries have an eigenbasis."""
    sizes = {str(i): x.size for i, x in enumerate(leaves) if min(matrix_shape(x.shape)[1:]) > 1}
    return 2 * sum(sizes[i] for i in sides) > sum(sizes.values())


def _shared(updates: optax.Updates, jacobian: Jacobian | None) -> list[bool]:
    """For each leaf, whether the encoder reads it. `optax.masked` may have hidden some leaves."""
    if jacobian is None:
        return [True] * len(jax.tree.leaves(updates))
    flags = jax.tree.unflatten(jax.tree.structure(jacobian.params), jacobian.shared)
    nodes, structure = jax.tree.flatten(updates, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    if len(nodes) == len(jacobian.shared):
        parts = jacobian.shared
    else:  # One node may hide a whole subtree.
        parts = structure.flatten_up_to(flags)  # type: ignore[attr-defined]
    return [f for f, x in zip(parts, nodes, strict=True) if not isinstance(x, optax.MaskedNode)]
