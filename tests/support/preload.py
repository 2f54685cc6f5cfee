"""Imported once by the fork server, so that its processes start with the libraries and the tokenizer loaded."""

import os

import torch._dynamo  # noqa: F401  (a process's first engine imports it, with some 900 modules)

import dist_glue.training.sweep  # noqa: F401
from dist_glue.models.loading import PretrainedWeights
from support.memoization import memoize_package_metadata, memoize_tokenizers

memoize_package_metadata()
memoize_tokenizers()
if tiny_model := os.environ.get("TINY_MODEL_DIRECTORY"):
    _ = PretrainedWeights(tiny_model).tokenizer
