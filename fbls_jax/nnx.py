"""Steps with Flax NNX modules and `nnx.Optimizer`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from fbls_jax._base._programs import constants
from fbls_jax._make_step import Model, TrainStep, find_cycle
from fbls_jax.jacobian import _linearize
from fbls_jax.jacobian._jacobian import Jacobian


def linearize(
    encoder_fn: Callable[[Any], Any],
    heads_fn: Callable[[Any, Any], Any],
    model: nnx.Module,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """`fb.linearize` for a module, whose statistics and RNG counters advance once, in place.

    Args:
        encoder_fn: `encoder_fn(model) -> z`.
        heads_fn: `heads_fn(model, z) -> losses`, or `(losses, aux)` with `has_aux`.
        model: the module.
        wrt: the filter for the variables to train; the same as the optimiser's.
        has_aux: whether `heads_fn` returns an auxiliary output.
        **options: `axis_name`, `loss_scale` and `jacrev`, as for `fb.linearize`.

    Returns:
        `(losses, jacobian)`, or `(losses, jacobian, aux)`.
    """
    bare, rest, call = _functional(model, wrt)
    heads_with_aux = _linearize.with_aux("heads_fn", heads_fn, has_aux)

    def encode(values: Any) -> Any:
        z, advanced = call(encoder_fn, values, rest)
        return z, _linearize.Constant(advanced)

    def heads(values: Any, latent: Any) -> Any:
        z, advanced = latent
        (losses, aux), final = call(heads_with_aux, values, advanced.value, z)
        return losses, (final, aux)

    losses, jacobian, (final, aux) = _linearize.linearize(
        encode, heads, bare, has_aux="heads", **options
    )
    return _finish(model, wrt, final, losses, jacobian, aux)[: 2 + has_aux]


def linearize_losses(
    losses_fn: Callable[[Any], Any],
    model: nnx.Module,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """`fb.linearize_losses` for a module. The arguments are as for `linearize`."""
    bare, rest, call = _functional(model, wrt)
    losses_with_aux = _linearize.with_aux("losses_fn", losses_fn, has_aux)

    def pure(values: Any) -> Any:
        (losses, aux), final = call(losses_with_aux, values, rest)
        return losses, (final, aux)

    losses, jacobian, (final, aux) = _linearize.linearize_losses(
        pure, bare, has_aux=True, **options
    )
    return _finish(model, wrt, final, losses, jacobian, aux)[: 2 + has_aux]


def _finish(
    model: nnx.Module, wrt: Any, state: Any, losses: Any, jacobian: Jacobian, aux: Any
) -> tuple[Any, ...]:
    _refuse_closure(jacobian, _functional(model, wrt)[0])
    nnx.update(model, state)
    carriers = jax.tree.map(lambda _: jacobian, nnx.state(model, wrt))
    fields = {field.name: getattr(jacobian, field.name) for field in dataclasses.fields(jacobian)}
    return losses, _ModuleJacobian(**fields, carriers=carriers), aux


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ModuleJacobian(Jacobian):
    """`nnx.Optimizer` filters its gradients by variable, so each variable carries the Jacobian."""

    carriers: Any

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return [(jax.tree_util.DictKey(key), x) for key, x in self.carriers.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Any:
        return jax.tree.leaves(children)[0]


def _functional(model: nnx.Module, wrt: Any) -> tuple[Any, Any, Callable[..., tuple[Any, Any]]]:
    """The trained arrays, the other state, and a way to call a function on a module of both."""
    graph, params, *others = nnx.split(model, wrt, ...)

    def call(fn: Callable[..., Any], values: Any, rest: Any, *args: Any) -> tuple[Any, Any]:
        variables = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(values))
        copy = nnx.merge(graph, variables, rest, copy=True)
        return fn(copy, *args), nnx.state(copy, nnx.Not(wrt))

    # `nnx.Optimizer` hands its transformation bare arrays, so the Jacobian must hold the same.
    return nnx.map_state(lambda _, variable: variable.get_raw_value(), params), others[0], call


def _refuse_closure(jacobian: Jacobian, params: Any) -> None:
    """Requires that no parameter is read only from a module that the functions close over."""
    through_encoder = [jacobian.latent is not None and shared for shared in jacobian.shared]
    leaves = zip(
        jax.tree.leaves_with_path(params), through_encoder, jacobian.head_rows(), strict=True
    )
    idle = [leaf for leaf, shared, rows in leaves if not shared and not rows.blocks]
    if not idle:
        return
    closed = constants(lambda p: jacobian.evaluate(p, *jacobian.encode(p)), jacobian.params)
    for path, value in idle:
        if any(value is constant for constant in closed):
            raise ValueError(
                f"The parameter {jax.tree_util.keystr(path)} is read from a module that encoder_fn "
                "or heads_fn closes over, so it would never train. Use the module that they are "
                "given, as in `lambda m, z: m.head(z)`. To freeze it, pass fbls(multipliers=...)."
            )


def update(
    optimizer: nnx.Optimizer, model: nnx.Module, jacobian: Jacobian, **extra_args: Any
) -> None:
    """`optimizer.update(model, jacobian)`, and the `jacobian=` that a bare chain needs."""
    optimizer.update(model, jacobian, jacobian=jacobian, **extra_args)


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def make_step(
    encoder_fn: Callable[..., Any] | None = None,
    heads_fn: Any = None,
    model: Any = None,
    optimizer: Any = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    has_aux: bool = False,
    task_mask_fn: Callable[..., Any] | None = None,
    donate: bool = True,
    jacrev: bool = False,
) -> Callable[..., Any]:
    """`fb.make_step` for a module, which the functions are given, and its `nnx.Optimizer`.

    Call it as `make_step(loss_fn, model, optimizer)`, or with `encoder_fn` and `heads_fn` in place
    of `loss_fn`. The step reads and writes the variables in place, and keeps their shardings. Other
    attributes, such as the flags that `model.eval()` sets, are fixed when the step is made.

    Returns:
        `step(*batch) -> losses`, or `(losses, aux)` with `has_aux`.
    """
    given = loss_fn, encoder_fn, heads_fn, model, optimizer
    *fns, model, optimizer = (x for x in given if x is not None)
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}: pass nnx.Optimizer(model, tx, wrt=...)."
        )
    evaluating = [
        (module, flag)
        for _, module in nnx.iter_modules(model)
        for flag in ("deterministic", "use_running_average")
        if getattr(module, flag, None) is True
    ]
    functions = Model.of(fns, has_aux, task_mask_fn, jacrev)
    graph, state = nnx.split((model, optimizer))
    nodes, structure = jax.tree.flatten(state, is_leaf=_is_variable)
    variables = [node for node in nodes if isinstance(node, nnx.Variable)]
    cycle = find_cycle(optimizer.opt_state)
    place = next((i for i, variable in enumerate(variables) if variable is cycle), None)

    def pure(search: Any, values: list[Any], /, *batch: Any, **keywords: Any) -> Any:
        fresh = iter(values)
        own = [x.replace(next(fresh)) if isinstance(x, nnx.Variable) else x for x in nodes]
        copies = module, opt = nnx.merge(graph, jax.tree.unflatten(structure, own), copy=True)
        using = linearize, linearize_losses
        jacobian, extra, outputs = functions.linearize(module, batch, keywords, using, wrt=opt.wrt)
        _refuse_closure(jacobian, _functional(model, opt.wrt)[0])
        update(opt, module, jacobian, search=search, **extra)
        stepped = jax.tree.leaves(nnx.state(copies), is_leaf=_is_variable)
        values = [x.get_raw_value() for x in stepped if isinstance(x, nnx.Variable)]
        return values, outputs if has_aux else outputs[0]

    compiled = TrainStep(
        pure,
        lambda args: None if place is None else args[0][place],
        donate_argnums=(0,) if donate else (),
    )

    def step(*batch: Any, **keywords: Any) -> Any:
        if not all(getattr(module, flag) for module, flag in evaluating):
            raise ValueError(
                "The step was made in evaluation mode and keeps it, but the model is now in "
                "training mode. Call model.train() before make_step."
            )
        values = [variable.get_raw_value() for variable in variables]
        values, outputs = compiled(values, *batch, **keywords)
        for variable, value in zip(variables, values, strict=True):
            variable.set_raw_value(value)
        return outputs

    return step
