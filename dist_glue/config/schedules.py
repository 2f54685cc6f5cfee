"""Learning-rate schedules, by the names of transformers' `lr_scheduler_type`."""

import math
from collections.abc import Callable

DEFAULT_SCHEDULER = "linear"

# The factor of the peak learning rate after the warm-up, from the step, the warm-up's length and the run's.
DECAY_FUNCTIONS: dict[str, Callable[[int, int, int], float]] = {
    "linear": lambda step, warmup_steps, step_count: (step_count - step) / (step_count - warmup_steps),
    "cosine": lambda step, warmup_steps, step_count: (
        0.5 * (1 + math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps)))
    ),
    "constant": lambda *_: 1.0,
    "constant_with_warmup": lambda *_: 1.0,
    "inverse_sqrt": lambda step, warmup_steps, _: math.sqrt(
        (scale := warmup_steps or 10_000) / (step - warmup_steps + scale)
    ),
}
