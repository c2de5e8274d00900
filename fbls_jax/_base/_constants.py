"""Every constant of the default rule, with its reason. All memories and lengths are in steps."""

SHORT_MEMORY = 10
"""Long enough to average a mini-batch's noise, and short enough to follow a falling loss."""
LONG_MEMORY = 100
"""For what is noisier or changes more slowly. It is the β₂ = 0.99 that a tuned Adam prefers."""
MEMORY_SHARE = 0.1
"""No mean remembers more than this share of the run so far, as early gradients are far larger."""

# Balancing the tasks.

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

MOMENTUM_MEMORY = 20
"""Muon's usual momentum of 0.95."""
NARROW = (0.75, 1.75)
"""Decades between the arithmetic and the geometric mean of a side's eigenvalues. Transformers have
about the first. PDEs have the second, and lie in a narrow valley: a long momentum follows it, and
orthogonalising would stir up the directions that have settled."""
JUDGED_SIDE = 16
"""A shorter side has too few eigenvalues to tell anything by."""
NOISE_FLOOR = 1e-5
"""Of the shared gradient's typical entry. Float32 rounding is 100 times smaller still."""
BLOCK = 128
"""A longer side is rotated in blocks, so that the cost for each weight is bounded."""
NEWTON_SCHULZ = ((3.7418, -5.5913, 2.3037), (2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012))
"""The last three of the five quintic turns of modded-nanogpt, by Keller Jordan and its
contributors. They bring singular values from 0.03 up to about 1, enough after the rotation."""
LONGEST_ASPECT = 16
"""A matrix that is longer than this, and than as many blocks, is a table of rows."""
USES_PER_SIDE = 4
"""With this many rows of batch for each of a block's, orthogonalising adds half to a step."""
SMALL_BATCH, LARGEST_GAIN = 32, 2.0
"""A larger batch is less noisy, and an orthogonalised step grows with its fourth root, up to this.
Transformers want the longer step, while at 32 rows it nearly doubles a rare task's loss."""
NORM_BOUND, PULL = 2.0, 0.2
"""Beyond this many times its start, a matrix is pulled back by a step that grows to about that of
pure noise. So noise cannot take it further, while a steady gradient can."""

# The rate.

MAX_LEARNING_RATE = 0.1
"""An array's step over its size. One value serves every network that starts from random weights."""
VECTOR_SIZE = 0.1
"""Biases and gains start at 0 or 1, which says nothing of how far they must move."""
VECTOR_SHARE = 1 / 3
"""A vector's size is at least this share of its magnitude, as gains and constants need."""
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
RADIUS, PRETRAINED_RADIUS = 1.0, 0.3
"""Trained features survive steps that move them by the second share of their spread. A random
ResNet's move further, and it memorises its data if they are held back."""
LEAST_SPREAD = 0.02
"""Random features that are smaller than this have yet to grow, which the radius must not hinder.
Those of a network of sines are 0.03 before its factor of 30."""
SPIKINESS_MARGIN = 1.5
"""Times (shorter side)^−⅔. A random matrix's top singular value strays by a third as much."""
STRAIGHT = 0.05
"""A loss that misses its slope's forecast by less than this share has yet to meet any curvature."""
NARROWEST_RADIUS = 1 / 3
"""The radius narrows as the default decay does, down to this, since a longer momentum goes further
on steps of the same length. With no schedule to decay the rate, it goes on to the square."""
SLACK = 3.0
"""In usual changes of a loss from one step to the next. A smaller rise is no evidence."""
TRIALS = 4
"""A loss that rises at an eighth of the step too is not rising because of the step's length."""
LARGEST_CUT, LARGEST_RISE = 0.25, 2.0
"""Of the ceiling in one search: a secant is not to be trusted far from where it was taken."""
LOWEST_CEILING = 2.0**-16
"""From here, 16 searches restore the whole rate."""
