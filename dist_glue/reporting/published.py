"""The GLUE table of MP-ISMoE (AAAI 2026, arXiv 2605.04058), copied, not measured."""

import re
from collections.abc import Iterable

SOURCE = "MP-ISMoE, arXiv 2605.04058"
SPLIT = "paper_test"
SEEDS = 3

# Parameters in percent, train memory, test memory, a score for each task in the order of GLUE_TASK_NAMES, the average.
_TABLES: dict[str, dict[str, tuple[float, ...]]] = {
    "t5-large": {
        "mp-ismoe-sherl": (0.81, 7.6, 2.80, 66.4, 96.5, 93.4, 90.3, 88.9, 94.9, 81.6, 92.7, 88.1),
        "mp-ismoe-unipt": (1.75, 9.9, 2.82, 66.7, 96.5, 93.1, 90.0, 88.7, 94.7, 79.8, 92.4, 87.7),
        "sherl": (0.64, 7.1, 2.80, 65.6, 95.8, 92.9, 89.6, 88.6, 94.2, 80.8, 92.1, 87.5),
        "unipt": (0.92, 9.1, 2.82, 65.7, 95.8, 92.0, 89.7, 88.2, 94.2, 79.6, 92.0, 87.2),
        "lst": (1.23, 12.2, 2.88, 65.3, 95.7, 91.6, 89.7, 88.6, 94.1, 79.9, 92.4, 87.1),
    },
    "t5-base": {
        "mp-ismoe-sherl": (1.48, 3.3, 0.87, 62.4, 94.3, 89.6, 89.3, 85.9, 93.2, 72.8, 91.5, 84.9),
        "mp-ismoe-unipt": (2.41, 3.2, 0.86, 63.4, 94.6, 91.6, 89.1, 85.7, 93.4, 70.9, 90.0, 84.8),
        "sherl": (0.85, 2.9, 0.87, 61.1, 93.7, 89.4, 88.8, 85.3, 93.3, 71.9, 90.9, 84.3),
        "unipt": (1.36, 2.9, 0.86, 62.2, 94.2, 90.8, 88.9, 85.5, 93.3, 69.8, 89.7, 84.3),
        "lst": (1.74, 5.5, 0.88, 58.1, 94.1, 90.4, 88.8, 85.6, 93.3, 71.9, 90.7, 84.1),
        "full": (100, 17.6, 0.86, 62.8, 93.9, 91.9, 89.9, 86.2, 92.5, 74.1, 90.3, 85.2),
        "adapter": (1.63, 13.0, 0.87, 64.4, 94.2, 88.9, 88.9, 86.4, 93.1, 75.1, 91.1, 85.3),
        "lora": (1.71, 12.6, 0.86, 63.3, 94.3, 90.1, 89.0, 86.3, 93.2, 75.5, 90.9, 85.3),
        "bitfit": (0.13, 10.7, 0.86, 61.8, 94.3, 91.0, 88.7, 85.6, 93.1, 67.6, 90.8, 84.1),
        "prompt": (0.03, 22.2, 0.87, 0, 90.3, 74.6, 88.5, 82.5, 92.5, 59.5, 90.1, 72.2),
    },
}
# A hub name, a directory of that name, or the hub's cache. Flan-T5 and T5 v1.1 are other backbones.
_BACKBONE_PATTERN = re.compile(r"(?:^|/|--)(t5-base|t5-large)(?:/snapshots/\w+)?/?$")


def get_published_figures(model_names: Iterable[str]) -> dict[str, tuple[float, ...]]:
    """Return the figures by method for the first of `model_names` that the paper evaluates, or an empty dict."""
    matches = filter(None, (_BACKBONE_PATTERN.search(name.lower()) for name in model_names))
    return next((_TABLES[match[1]] for match in matches), {})
