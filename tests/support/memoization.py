"""Caches slow, pure lookups that every job repeats, for the lifetime of a test process."""

import importlib.metadata
from functools import cache

import xxhash


def memoize_package_metadata():
    """Accelerate parses the metadata of several packages for each engine."""
    importlib.metadata.version = cache(importlib.metadata.version)
    importlib.metadata.metadata = cache(importlib.metadata.metadata)


def memoize_tokenizers():
    """The key is the contents of the tokenizer's files, so an edited file is loaded again. Errors are not cached."""
    from dist_glue.models import loading, tokenizer

    results = {}

    def load_tokenizer(files, config, vocab_size):
        vocabulary_path = tokenizer._find_vocabulary_file(files)
        paths = [vocabulary_path, *(vocabulary_path.with_name(name) for name in tokenizer.OPTIONAL_FILES)]
        digests = tuple((path.name, xxhash.xxh3_128_digest(path.read_bytes())) for path in paths if path.is_file())
        key = (digests, vocab_size, config.model_type, getattr(config, "eos_token_id", None))
        if key not in results:
            loaded, fingerprint = tokenizer.load_tokenizer(files, config, vocab_size)
            # Each job sorts the vocabulary for the backbone's fingerprint, which is quick if it is already sorted.
            loaded.get_vocab = dict(sorted(loaded.get_vocab().items())).copy
            results[key] = loaded, fingerprint
        return results[key]

    loading.load_tokenizer = load_tokenizer
