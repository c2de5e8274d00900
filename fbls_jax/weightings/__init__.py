"""Ways to weight task gradients, as functions of their Gram matrix or of the losses.

A weighting is `fn(gramian, *, mask=None, **options) -> (weights, info)`, and its direction is
d = Σ weights[t]·gₜ. A masked task gets weight zero, and the others get what they would get without
it. A `StatefulWeighting` also remembers earlier steps, and a `LossWeighting` reads only the losses.
`fbls_jax.combine_tasks` turns any of them into an Optax transformation.
"""

from fbls_jax.weightings._aligned_mtl import aligned_mtl
from fbls_jax.weightings._cagrad import cagrad
from fbls_jax.weightings._common import SolverInfo
from fbls_jax.weightings._config import config
from fbls_jax.weightings._dual_cone import dualproj, upgrad
from fbls_jax.weightings._dwa import DWAState, dwa
from fbls_jax.weightings._fairgrad import fairgrad, nash_mtl
from fbls_jax.weightings._famo import FAMOState, famo
from fbls_jax.weightings._fixed import fixed
from fbls_jax.weightings._frank_wolfe import FrankWolfeInfo, frank_wolfe
from fbls_jax.weightings._gradnorm import GradNormState, gradnorm
from fbls_jax.weightings._gram import StatefulWeighting
from fbls_jax.weightings._imtl_g import IMTLGInfo, imtl_g
from fbls_jax.weightings._loss_weighting import LossWeighting
from fbls_jax.weightings._moving_average import MovingAverageState, moving_average
from fbls_jax.weightings._pcgrad import pcgrad
from fbls_jax.weightings._tchebycheff import TchebycheffState, smooth_tchebycheff
from fbls_jax.weightings._uncertainty import UncertaintyState, uncertainty
from fbls_jax.weightings._with_key import with_key

__all__ = [
    "DWAState",
    "FAMOState",
    "FrankWolfeInfo",
    "GradNormState",
    "IMTLGInfo",
    "LossWeighting",
    "MovingAverageState",
    "SolverInfo",
    "StatefulWeighting",
    "TchebycheffState",
    "UncertaintyState",
    "aligned_mtl",
    "cagrad",
    "config",
    "dualproj",
    "dwa",
    "fairgrad",
    "famo",
    "fixed",
    "frank_wolfe",
    "gradnorm",
    "imtl_g",
    "moving_average",
    "nash_mtl",
    "pcgrad",
    "smooth_tchebycheff",
    "uncertainty",
    "upgrad",
    "with_key",
]
