import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_glue.data.sampler import TokenBatchSampler


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=40),
    st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple),
    st.integers(1, 300),
)
@settings(derandomize=True, max_examples=100, deadline=None)
def test_ranks_get_each_row_once_in_equally_many_micro_batches_within_max_tokens(lengths, cache_groups, max_tokens):
    lengths, global_batch = np.array(lengths), np.arange(len(lengths))
    samplers = [TokenBatchSampler(rank, cache_groups, max_tokens) for rank in range(len(cache_groups))]
    batches_by_rank = [sampler.split_batch(global_batch, lengths) for sampler in samplers]
    assert len({tuple((batch.token_count, batch.is_last) for batch in batches) for batches in batches_by_rank}) == 1
    micro_batches = [batch for batches in batches_by_rank for batch in batches]
    assert sorted(np.concatenate([batch.rows for batch in micro_batches])) == global_batch.tolist()
    assert all(lengths[batch.rows].sum() < max_tokens + 2 * lengths.max() for batch in micro_batches)
