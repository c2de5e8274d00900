"""Data-parallel training on every device that JAX can see, from a laptop to a TPU slice.

On a TPU slice or under Slurm, start `python -m examples.distributed --cluster` on every host.
Elsewhere give each process `--coordinator HOST:PORT --num-processes N --process-id I`.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import fbls_jax as fb
from examples.networks.mlp import MLP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=256, help="over all devices")
    parser.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
    parser.add_argument("--coordinator")
    parser.add_argument("--num-processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if args.cluster or args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
        )

    encoder, heads = MLP((64, 64), activate_final=True), MLP((2,))
    tx = fb.fbls(2, optax.cosine_decay_schedule(1.0, args.steps))

    @jax.jit
    def init() -> Any:
        keys = jax.random.split(jax.random.key(0))
        params = encoder.init(keys[0], jnp.ones(4)), heads.init(keys[1], jnp.ones(64))
        return params, tx.init(params)

    @jax.jit
    def draw(count: int) -> tuple[jax.Array, jax.Array]:
        key = jax.random.fold_in(jax.random.key(1), count)
        x = jax.random.normal(key, (args.batch_size, 4), out_sharding=jax.P("data"))
        return x, jnp.stack([jnp.sin(x[:, 0] + x[:, 1]), jnp.tanh(x[:, 2] * x[:, 3])], axis=1)

    step = fb.make_step(
        lambda p, x, y: encoder.apply(p[0], x),
        lambda p, z, x, y: optax.squared_error(jnp.asarray(heads.apply(p[1], z)), y).mean(0),
        tx,
    )

    with jax.set_mesh(
        jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    ):
        params, opt_state = init()
        for count in range(args.steps):
            params, opt_state, losses = step(params, opt_state, *draw(count))
            if count % 8 == 0:  # A long queue of collectives can deadlock CPU devices.
                jax.block_until_ready(params)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} process(es), {jax.device_count()} device(s)")
        for task, loss in enumerate(losses.tolist()):
            print(f"task {task}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
