"""Builds networks and their inputs without an engine."""

from functools import cache

import numpy as np
import torch
from transformers import T5ForConditionalGeneration

from dist_glue.data.batch_shapes import compute_exact_shape
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.packing import PackedBatch, SequenceLayout
from dist_glue.data.sampler import MicroBatch
from dist_glue.methods.base import BuildContext
from dist_glue.methods.loaders import build_dataloader
from dist_glue.methods.loading import load_method_class
from dist_glue.methods.registry import METHODS
from dist_glue.models.device_profiles import CPU_PROFILE
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.objectives.linear_head import LinearHeadConfig
from dist_glue.objectives.regression import SCALE_WORDS
from dist_glue.objectives.verbalizer import Verbalizer
from dist_glue.runtime.executors import Executor

CPU = torch.device("cpu")
SIDE_METHODS = [name for name, path in METHODS.items() if ".side." in path and name != "probe"]
TRAINED_METHODS = [name for name in METHODS if name not in ("frozen", "probe")]
TEXTS = [
    "rte sentence1: "
    + "The harbour froze early that year, and the ferries stayed in port. " * 10
    + "sentence2: Boats ran.",
    "sst2 sentence: a warm, funny film that never outstays its welcome",
    "sst2 sentence: dull from the first scene to the last one",
    "cola sentence: The the dog barked loud.",
    "cola sentence: Go.",
]
load_pretrained = cache(PretrainedWeights)


def load_reference_t5(name):
    return T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()


def create_weight_loader(model, bits):
    return WeightLoader(load_pretrained(model), WEIGHT_FORMATS[bits])


def create_layout(lengths, compute_shape=compute_exact_shape):
    shape = compute_shape(np.array(lengths))
    return SequenceLayout(torch.tensor([*lengths, *[1] * (shape.row_count - len(lengths))]), shape)


def pack_rows(rows):
    return PackedBatch(
        torch.tensor([token for row in rows for token in row]), create_layout([len(row) for row in rows])
    )


def get_row_features(features, row):
    start, length = features.layout.starts[row], features.layout.lengths[row]
    return features.hidden_states["encoder"][:, start : start + length], features.hidden_states["decoder"][:, row]


def build_network(name, model, words=("negative", "positive"), bits=None, options=None, profile=CPU_PROFILE, **context):
    """Return a method's network, and a function from texts to its input."""
    pretrained = load_pretrained(model)
    method = load_method_class(name)(**(options or {})).resolve_options(pretrained.backbone)
    verbalizer = Verbalizer.from_words(words, pretrained.tokenizer, allows_second_position=words == SCALE_WORDS)
    context = BuildContext(create_weight_loader(model, bits or method.backbone_bits[0]), verbalizer, **context)
    loader = build_dataloader(method, context, 4096, Executor(CPU), profile)

    def collate_texts(texts):
        input_ids = pretrained.tokenizer(texts).input_ids
        lengths, rows = np.array([len(ids) for ids in input_ids]), np.arange(len(texts))
        dataset = TokenizedDataset(np.concatenate(input_ids), lengths, lengths.cumsum() - lengths, 0)
        ((_, inputs),) = loader.iterate_inputs(dataset, [MicroBatch(rows, lengths.sum(), rows, True)])
        return loader.load_batch(inputs)

    torch.manual_seed(0)
    return method.build(context), collate_texts


def build_linear_network(name, model, task, options=None, profile=CPU_PROFILE):
    """Return a method's network with a linear head, and a function from a list of text pairs to its input."""
    pretrained = load_pretrained(model)
    method = load_method_class(name)(**(options or {})).resolve_options(pretrained.backbone)
    context = BuildContext(create_weight_loader(model, method.backbone_bits[0]), LinearHeadConfig(task.objective))
    loader = build_dataloader(method, context, 4096, Executor(CPU), profile)

    def collate_pairs(pairs):
        dataset = pretrained.encode_texts(task, tuple(map(list, zip(*pairs, strict=True))), 64, "longest")
        rows = np.arange(len(pairs))
        ((_, inputs),) = loader.iterate_inputs(dataset, [MicroBatch(rows, dataset.lengths.sum(), rows, True)])
        return loader.load_batch(inputs)

    torch.manual_seed(0)
    return method.build(context), collate_pairs


def perturb_parameters(network, std=0.1):
    """Add noise to every trainable weight, so that a zero initialization masks no error."""
    with torch.no_grad():
        for parameter in network.get_trainable_parameters().values():
            parameter.add_(torch.randn_like(parameter) * std)
    return network
