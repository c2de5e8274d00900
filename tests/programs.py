"""The cost of a function, read from its lowered program on any platform."""

import math
import re

import jax


def array_sizes(fn, *args):
    """The entries of each array that the program computes. Lowering drops the unused ones."""
    text = jax.jit(fn).lower(*args).as_text()
    results = re.findall(r"^ *%.* = .*tensor<((?:\d+x)*)\D[^<]*$", text, re.MULTILINE)
    return [math.prod(map(int, sizes.split("x")[:-1])) for sizes in results]
