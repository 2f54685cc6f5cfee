"""The batches of a scenario that take the most memory, each as its rows' lengths."""

from dataclasses import dataclass

import numpy as np

from dist_glue.data.sampler import TokenBatchSampler, split_by_token_budget
from dist_glue.planning.scenario import Scenario

SIMULATED_STEP_COUNT = 100
# Beside a token's activations, T5's decoder takes about this much for a row, and attention for a pair of tokens.
ROW_COST, TOKEN_PAIR_COST = 4, 1 / 500


def compute_relative_cost(lengths: np.ndarray) -> float:
    return float(lengths.sum() + ROW_COST * len(lengths) + TOKEN_PAIR_COST * np.square(lengths).sum())


def may_exceed_training(eval_lengths: np.ndarray, training_lengths: np.ndarray) -> bool:
    """A pass without gradients takes well under two thirds of the memory of one with them."""
    return compute_relative_cost(eval_lengths) > 1.5 * compute_relative_cost(training_lengths)


@dataclass(frozen=True)
class SimulatedSteps:
    """Rank 0's part of random training batches."""

    largest_micro_batch: np.ndarray
    micro_batch_count: int = 1  # in the median step
    token_count: float = 0.0


def simulate_steps(scenario: Scenario, max_tokens: int) -> SimulatedSteps:
    """The counts are those of the task with the most tokens in a step."""
    if not scenario.has_steps:
        return SimulatedSteps(np.zeros(0, np.int64))
    recipe, added_count = scenario.recipe, scenario.method.added_token_count
    sampler = TokenBatchSampler(0, (0,) * scenario.resident_sharding.world_size, max_tokens)
    generator, candidates, medians = np.random.default_rng(0), [], []
    for workload in scenario.workloads:
        lengths, counts = workload.create_lengths(workload.train_row_count, recipe.max_length) + added_count, []
        for step in range(min(recipe.step_count, SIMULATED_STEP_COUNT)):
            rows = generator.choice(len(lengths), min(recipe.batch_size, len(lengths)), replace=False)
            if step == 0:
                rows[0] = len(lengths) - 1  # the longest
            micro_batches = [lengths[micro_batch.rows] for micro_batch in sampler.split_batch(rows, lengths)]
            candidates += micro_batches
            counts.append((int(np.concatenate(micro_batches).sum()), len(micro_batches)))
        medians.append(sorted(counts)[len(counts) // 2])
    token_count, micro_batch_count = max(medians)
    return SimulatedSteps(max(candidates, key=compute_relative_cost) - added_count, micro_batch_count, token_count)


def find_extreme_groups(scenario: Scenario, token_budget: int, includes_training_rows: bool) -> list[np.ndarray]:
    """Evaluation and the cache group rows by length. Return the costliest groups of long rows and of short rows."""
    added_count = scenario.method.added_token_count
    longest, shortest = [], []
    for workload in scenario.workloads:
        row_count = max(workload.eval_row_count, workload.train_row_count * includes_training_rows)
        lengths = workload.create_lengths(row_count, scenario.recipe.max_length) + added_count
        groups = split_by_token_budget(np.arange(row_count), lengths, token_budget)
        longest.append(lengths[groups[0]])
        shortest.append(lengths[groups[-1]])
    extremes = [max(longest, key=compute_relative_cost), max(shortest, key=len)]
    is_uniform = extremes[0].min() == extremes[1].min()
    return [lengths - added_count for lengths in extremes[: 1 if is_uniform else 2]]
