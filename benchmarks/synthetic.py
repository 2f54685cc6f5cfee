"""Synthetic inputs for an offline machine: random weights of the real shapes, and rows of the real lengths."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file
from transformers import T5Config, T5ForConditionalGeneration, T5Tokenizer

from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.tasks import GLUE
from dist_glue.planning.workload import GLUE_LENGTHS, PERCENTILES, Workload

MODEL_CONFIGS = {
    "t5-tiny": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2},
    "t5-narrow": {"d_model": 64, "d_kv": 64, "d_ff": 64, "num_heads": 1, "num_layers": 2},  # LST keeps 8 of d_kv
    "t5-deep": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 24},  # T5-large's operations
    "t5-small": {"d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
    "t5-base": {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12},
    "t5-large": {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "num_layers": 24},
    "t5-3b": {"d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_heads": 32, "num_layers": 24},
    "t5-11b": {"d_model": 1024, "d_kv": 128, "d_ff": 65536, "num_heads": 128, "num_layers": 24},
}
WORDS = ("the", "and", "with", "house", "water", "people", "year", "good", "small", "work")  # one token each
TASKS = ("cola", "mrpc", "mnli")
# The min_length training row in T5 tokens, and the number of training rows of each length from there on.
LENGTH_HISTOGRAMS = {
    "cola": (
        7,
        "3 61 207 457 739 886 1070 954 829 727 555 424 351 226 216 173 141 103 103 58 52 48 52 43 12 13 12 9 4 5 6 2 2 "
        "0 2 2 1 1 0 0 0 0 1 0 1",
    ),
    "mrpc": (
        30,
        "1 0 2 0 3 2 3 9 9 7 16 15 13 21 18 26 27 35 38 47 43 54 51 36 71 60 66 74 64 66 82 68 82 68 83 88 80 64 81 80 "
        "79 82 79 82 87 95 89 86 83 72 86 71 83 70 72 67 53 74 65 57 52 44 46 42 43 22 22 27 20 15 25 11 19 17 16 10 5 "
        "4 6 3 7 2 4 3 2 0 2 3 1 1 2 1 1 1 1 0 0 0 0 0 0 0 0 0 0 2 0 0 0 0 0 0 0 1",
    ),
}


def get_template_words(task: str) -> list[str]:
    return [*GLUE[task].objective.label_words, *(f"{prompt}:" for prompt in GLUE[task].prompts)]


def write_random_shards(config: T5Config, directory: Path) -> None:
    """Write bf16 weights at T5's initial scales, one block to a shard, so that the model is never in memory."""
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in T5ForConditionalGeneration(config).named_parameters()}
    config.save_pretrained(directory)
    weight_map = {}
    for index, (_, keys) in enumerate(groupby(shapes, lambda key: key.split(".layer.")[0])):
        tensors = {}
        for key in keys:
            std = 1.0 if key == "shared.weight" else (shapes[key][-1] * (config.d_kv if ".q." in key else 1)) ** -0.5
            tensor = torch.ones(shapes[key]) if len(shapes[key]) == 1 else torch.empty(shapes[key]).normal_(std=std)
            tensors[key] = tensor.bfloat16()
        save_file(tensors, directory / (filename := f"model-{index:05}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, filename)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def create_random_model(name: str, parent_directory: Path) -> str:
    directory = parent_directory / Path(name).name
    if not directory.exists():
        config = T5Config(**MODEL_CONFIGS[directory.name], decoder_start_token_id=0)
        torch.manual_seed(0)
        write_random_shards(config, directory)
        task_words = [word for task in TASKS for word in (task, *get_template_words(task))]
        pieces = ["<pad>", "</s>", "<unk>", "▁", *dict.fromkeys(f"▁{word}" for word in (*WORDS, *task_words))]
        T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(directory)
    return str(directory)


def get_row_lengths(task: str) -> np.ndarray:
    if task not in LENGTH_HISTOGRAMS:
        max_length = GLUE_LENGTHS[task][PERCENTILES.index(99)]  # the table's tail is too sparse to interpolate
        return Workload(GLUE[task], 0, 0, GLUE_LENGTHS[task]).create_lengths(10_000, max_length)
    min_length, histogram = LENGTH_HISTOGRAMS[task]
    counts = [int(count) for count in histogram.split()]
    return np.repeat(min_length + np.arange(len(counts)), counts)


def create_random_glue(directory: Path, length: int | None = None) -> str:
    """Write the hub's layout. With `length`, every row has at least that many tokens."""
    generator = np.random.default_rng(0)
    for name in TASKS:
        task = GLUE[name]
        parts = ["validation_matched", "validation_mismatched"] if name == "mnli" else ["validation"]
        (directory / name).mkdir(parents=True)
        for part in ["train", *parts]:
            row_count = min(OFFICIAL_TASKS[name].sizes["train"], 10_000) if part == "train" else 1000
            # The task's prefix, each prompt and the end of the row are one token each.
            word_counts = generator.permutation(get_row_lengths(name))[:row_count] - 2 - len(task.prompts)
            columns = {}
            for index, prompt in enumerate(task.prompts):
                field_counts = (word_counts + index) // len(task.prompts) if length is None else [length] * row_count
                columns[prompt] = [" ".join(generator.choice(WORDS, size)) for size in field_counts]
            columns |= {
                "label": generator.integers(len(task.objective.label_words), size=row_count),
                "idx": np.arange(row_count),
            }
            pq.write_table(pa.table(columns), directory / name / f"{part}-00000-of-00001.parquet")
    return str(directory)
