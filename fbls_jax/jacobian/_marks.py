"""Cutting an ordinary loss function in two where it calls `shared`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from fbls_jax._base._programs import equations, within
from fbls_jax.jacobian._programs import CALLS, bind, body, interpret

_NAME = "fbls_jax.shared"


def shared[Z](z: Z) -> Z:
    """Marks the latent inside a loss function, or inside a module that it calls.

    `make_step` and `linearize_losses` then treat all that leads to `z` as the encoder and the rest
    as the heads, and so need one backward pass in all. Several marks make one latent. A mark works
    under `jit`, `vmap` and `checkpoint`. Outside the library's calls, and in a model that is
    given as two functions, it does nothing.

    Mark nothing in a model whose losses differentiate it, as forces and PDEs do. Such a derivative
    goes round the mark, and so is minimised but not balanced.

    Args:
        z: any pytree of arrays.

    Returns:
        `z`.

    Examples:
        >>> from fbls_jax import linearize_losses
        >>> def losses_fn(x):
        ...     z = shared(2 * x)
        ...     return [z**2, 3 * z]
        >>> print(linearize_losses(losses_fn, 1.0)[1].task_gradients("latent")[0])
        [4. 3.]
    """
    return jax.tree.map(lambda x: checkpoint_name(x, _NAME) if isinstance(x, jax.Array) else x, z)


def _is_mark(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "name" and eqn.params["name"] == _NAME


class _Cut:
    """A program whose marks are all at its top level, to be run in parts."""

    def __init__(self, program: Any) -> None:
        jaxpr = getattr(program, "jaxpr", program)
        specs = [var.aval for var in jaxpr.invars]
        self.program = jax.make_jaxpr(lambda *args: _hoisted(program, args))(*specs)
        self.marks = [eqn.outvars[0] for eqn in self.program.eqns if _is_mark(eqn)]
        self.outputs = list(self.program.jaxpr.outvars)
        self._after = set(self.marks)
        for eqn in self.program.eqns:
            if any(map(self.is_after, eqn.invars)):
                self._after.update(eqn.outvars)
        used = (var for eqn in self.program.eqns for var in eqn.invars)
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in used):
            raise ValueError(
                "fb.shared cannot cut a function that uses a jax.Ref, whose writes might be lost: "
                "pass the model as encoder_fn and heads_fn."
            )

    def is_after(self, var: Any) -> bool:
        """Whether a variable depends on a mark."""
        return isinstance(var, core.Var) and var in self._after

    def run(self, wanted: Sequence[Any], args: Sequence[Any], latent: Any = None) -> list[Any]:
        """The variables `wanted`, from only the equations they need. `latent` replaces the marks.

        An equation with an effect, such as a print, runs on its own side of the marks.
        """
        jaxpr = self.program.jaxpr
        env = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*self.program.consts, *args], strict=True)
        )
        env |= {} if latent is None else dict(zip(self.marks, latent, strict=True))
        needed, kept = {var for var in wanted if isinstance(var, core.Var)}, []
        for eqn in reversed(jaxpr.eqns):
            here = any(map(self.is_after, eqn.invars)) == (latent is not None)
            if (eqn.effects and here) or any(v in needed and v not in env for v in eqn.outvars):
                kept.append(eqn)
                needed.update(var for var in eqn.invars if isinstance(var, core.Var))

        def read(var: Any) -> Any:
            return env[var] if isinstance(var, core.Var) else var.val

        for eqn in reversed(kept):
            inputs = list(map(read, eqn.invars))
            env.update(
                zip(eqn.outvars, inputs if _is_mark(eqn) else bind(eqn, *inputs), strict=True)
            )
        return list(map(read, wanted))


def _hoisted(program: Any, args: Sequence[Any]) -> list[Any]:
    """Runs a program, and brings the marks out of the calls that hold them."""

    def apply(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if _is_mark(eqn) or not any(map(_is_mark, within(eqn))):
            return bind(eqn, *args)
        if name not in CALLS:
            raise ValueError(
                f"fb.shared is called under {name}, where the model cannot be cut. Mark the value "
                f"that comes out of it, as in `z = fb.shared(z)` after the {name}."
            )
        if "policy" not in eqn.params:
            return _hoisted(body(eqn), args)
        # Each side of a checkpoint stays one, and so saves the same memory.
        cut, options = _Cut(body(eqn)), {"policy": eqn.params["policy"]}
        latent = shared(jax.checkpoint(lambda: cut.run(cut.marks, args), **options)())
        return jax.checkpoint(lambda: cut.run(cut.outputs, args, latent), **options)()

    return interpret(program, args, apply, lambda x: x)


def halves(
    losses_fn: Callable[[Any], tuple[Any, Any]], params: Any
) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]] | None:
    """The encoder and the heads of a function that returns `(losses, aux)`, if it has a mark.

    Each computes the leaves of `aux` that lie on its side. The third function joins those.
    """
    program, (losses, aux) = jax.make_jaxpr(losses_fn, return_shape=True)(params)
    if not any(_is_mark(eqn) for eqn, _ in equations(program)):
        return None
    cut, count = _Cut(program), len(jax.tree.leaves(losses))
    extra = cut.outputs[count:]
    early, late = ([v for v in extra if cut.is_after(v) == after] for after in (False, True))

    def encoder_fn(params: Any) -> tuple[Any, Any]:
        values = cut.run(cut.marks + early, jax.tree.leaves(params))
        return values[: len(cut.marks)], values[len(cut.marks) :]

    def heads_fn(params: Any, latent: Any) -> tuple[Any, Any]:
        values = cut.run(cut.outputs[:count] + late, jax.tree.leaves(params), latent)
        return jax.tree.unflatten(jax.tree.structure(losses), values[:count]), values[count:]

    def join(*sides: Any) -> Any:
        rest = list(map(iter, sides))
        leaves = [next(rest[cut.is_after(var)]) for var in extra]
        return jax.tree.unflatten(jax.tree.structure(aux), leaves)

    return encoder_fn, heads_fn, join
