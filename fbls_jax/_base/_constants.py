"""Every constant of the default rule, with its reason. All memories and lengths are in steps."""

# Balancing the tasks.

NORM_MEMORY = 10
"""Long enough to average a mini-batch's noise, and short enough to follow a falling loss."""
BALANCE_MEMORY = 100
"""A shorter mean rises after each batch with a rare label, which biases the step against those."""
FEWEST_NORMS = 3
"""The fewest gradients in a mean, however far apart they are."""
FADE = 0.25
"""A task's share falls by this power of its gradient's fall. At 0, tasks that pull one output
apart would be at rest anywhere between their optima."""
LEAD = 1 / 2
"""However far ahead a task is, it counts as this far, and so draws at most a double share. With
more, a long run starves the hard tasks."""
CONFLICT = 0.9
"""The part of a negative correlation that is made up for, so opposite tasks get tenfold shares."""
SURVEY_STEPS = 10
"""With no split, the steps between measurements for each backward pass that a measurement costs."""
LONGEST_INTERVAL = 250
"""Norms that are older than this say little, whatever they cost."""
GRAM_MEMORY = 100
"""Correlations are noisier than norms, and change more slowly."""
PRESENCE_MEMORY = 1000
"""Spans several visits of a task that is labelled in one batch of a few hundred."""
RARITY = 10.0
"""A rare task's batch of this weight doubles Adam's second moment, and no more."""
LARGEST_NORM = 20.0
"""In running means. A gradient beyond this is a bad batch, and is clipped."""
NOISE_PROBE = 2.0**-10
"""The relative change of the latent that tells a smooth loss from rounding noise."""
WIDER_PROBE = 32
"""A second change is this much larger."""
NOISE_MEMORY = 3
"""In searches. Noise passes that probe by chance about one time in ten."""

# The direction.

FIRST_MOMENT_MEMORY = 20
"""Muon's usual momentum of 0.95."""
PRECISE_MOMENT_MEMORY = 100
"""A small network with no encoder, as for a PDE, has exact targets in a narrow valley. A long
momentum follows the valley, and orthogonalising would stir up the directions that have settled."""
SECOND_MOMENT_MEMORY = 100
"""β₂ = 0.99, which a tuned Adam prefers on most problems of the suite."""
MEMORY_SHARE = 0.1
"""No moment remembers more than this share of the run so far, as early gradients are far larger."""
NOISE_FLOOR = 1e-5
"""Of the shared gradient's typical entry. Float32 rounding is 100 times smaller still."""
SMALL_NETWORK = 2**18
"""In parameters. Up to here a matrix is rotated even if only one side is short, and weights that
start small do better at the rate of a usual start."""
LARGEST_ROTATED_SIDE = 256
"""A side's factorisation costs its cube, so a longer one is left as it is."""
NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
"""Five quintic turns that bring singular values from 0.002 up to about 1. The coefficients are
those of modded-nanogpt, by Keller Jordan and its contributors."""
LONGEST_ASPECT = 16
"""A matrix longer than this is a table of rows, such as embeddings, which are not to be mixed."""
USES_PER_SIDE = 4
"""With this many rows of batch for each of a matrix's, orthogonalising doubles a step's work."""
PLAIN_SIDE = 128
"""Beyond this, Adam's own step shrinks with the root of the side, as its entries act in concert."""
ORTHOGONAL_GAIN = 3.0
"""An orthogonalised step has no dominant direction to overshoot in, and so can be longer."""

# The rate.

MAX_LEARNING_RATE = 0.1
"""An array's step over its size. One value serves every network that starts from random weights."""
SMALLEST_GAIN = 0.3
"""A matrix that starts below this over √fan-in is sized as if it started there. Either side may
hold the inputs, so their geometric mean stands for the fan-in."""
VECTOR_SIZE = 0.1
"""Biases and gains start at 0 or 1, which says nothing of how far they must move."""
VECTOR_SHARE = 0.125
"""Beyond about 1, a vector's size is this share of its magnitude, as for a physical constant."""
FIRST_FALL = 0.99
"""A schedule that is this far below its highest value so far has passed its peak."""
WARMUP_SHARE = 0.15
"""Of the schedule's mean time to fall to half its peak. That is 5% of a cosine run."""
WARMUP_RANGE = (32, 2000)
"""At least twice the first searches. A gentle decay may take far longer than the run lasts."""
DECAY_TIME, DECAY_POWER, DECAY_FLOOR = 100, 0.75, 0.03
"""With no schedule: a root decays too slowly to settle noisy targets, and the floor lets a long
run keep learning, at about the rate that people pick for a constant Adam."""
RELEASE_STEPS = 48
"""The warm-up of an array that first gets a gradient in the middle of a run. Three searches lower
the rate enough for trained weights."""

# The search.

FIRST_SEARCHES = 16
"""The first steps all search, so that the rate is known before the warm-up ends."""
RADIUS = 1.0
"""A step may not replace the latent outright. Random weights need no tighter limit."""
PRETRAINED_RADIUS = 0.3
"""Trained features survive steps that move them by this share of their spread."""
TRAINED_SPIKINESS = 1.25
"""Random matrices score at most 1, and those of trained networks from 1.1 to 4.5."""
PARAMETER_GAIN = 3.0
"""With no encoder the parameters stand in for the latent, which would move this much further."""
STRAIGHT = 0.05
"""A loss that misses its slope's forecast by less than this share has yet to meet any curvature."""
NARROWEST_RADIUS = 0.1
"""A search that is given no schedule narrows its radius as the default decay does, down to this."""
SLACK = 3.0
"""In usual changes of a loss from one step to the next. A smaller rise is no evidence."""
TRIALS = 4
"""A loss that rises at an eighth of the step too is not rising because of the step's length."""
LARGEST_CUT, LARGEST_RISE = 0.25, 2.0
"""Of the ceiling in one search: a secant is not to be trusted far from where it was taken."""
LOWEST_CEILING = 2.0**-16
"""From here, 16 searches restore the whole rate."""
