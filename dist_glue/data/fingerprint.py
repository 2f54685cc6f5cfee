"""The hash that identifies a run's rows. Stored run ids depend on it, so it must not change."""

import numpy as np
import xxhash

from dist_glue.data.examples import TaskData


def compute_data_fingerprint(data: TaskData) -> str:
    definition = data.task.serialize()
    digest = xxhash.xxh3_128(
        repr(tuple(definition[key] for key in ("prefix", "prompts", "classes", "values"))).encode()
    )
    for examples in (data.train, data.eval_examples):
        for column in examples.texts:
            digest.update(np.fromiter(map(len, column), np.int64).tobytes())
            digest.update("".join(column).encode())
        digest.update(examples.labels.tobytes())
    for name, rows in sorted(data.splits.items()):
        digest.update(name.encode() + rows.astype(np.int64).tobytes())
    return digest.hexdigest()
