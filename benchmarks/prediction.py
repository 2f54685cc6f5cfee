"""`SavedRun.predict` beside inference libraries, from texts to outputs."""

from collections.abc import Callable, Iterator
from functools import partial

import ctranslate2
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.harness import Harness, format_comparison, print_table
from benchmarks.speed import load_encoded_task
from dist_glue.inference.saved_run import SavedRun
from dist_glue.training.backbone_choice import SENTENCE_MODEL
from dist_glue.training.precision_choice import MIN_ROW_COUNT

ROW_COUNT, SINGLE_ROW_COUNT, WARMUP_ROW_COUNT = 500, 20, 50
PEER_BATCH_TOKENS = 2048
HEADER = ["Rows", "Ours, s", "Peer, s", "Speedup"]

Predict = Callable[[list], object]


def compare_predictors(harness: Harness, ours: Predict, peer: Predict, rows: list) -> Iterator[list[str]]:
    def predict_singly(predict: Predict) -> None:
        for row in rows[:SINGLE_ROW_COUNT]:
            predict([row])

    for predict in (ours, peer):
        predict(rows[:WARMUP_ROW_COUNT])
        predict_singly(predict)
    seconds = harness.measure_in_turn(partial(ours, rows), partial(peer, rows))
    yield [f"{len(rows)} in one call", *format_comparison(*seconds)]
    seconds = harness.measure_in_turn(partial(predict_singly, ours), partial(predict_singly, peer))
    yield [f"{SINGLE_ROW_COUNT}, one a call", *format_comparison(*seconds)]


def train_briefly(harness: Harness, **overrides: object) -> SavedRun:
    return SavedRun(harness.run_job(method="sherl", max_steps=1, max_train_examples=MIN_ROW_COUNT, **overrides))


def measure_prediction(harness: Harness) -> None:
    """The peer decodes one token, greedily, in batches that it sorts by length."""
    run, directory = train_briefly(harness, tasks=harness.task), str(harness.scratch_directory / "ctranslate2")
    ctranslate2.converters.TransformersConverter(harness.model).convert(directory, quantization="int8")
    translator = ctranslate2.Translator(
        directory, harness.device.type, compute_type="int8", intra_threads=torch.get_num_threads()
    )
    tokenizer, task = run.pretrained.tokenizer, run.task

    def translate_rows(rows: list[tuple[str, ...]]) -> None:
        fields = ([f"{prompt}: {text}" for prompt, text in zip(task.prompts, row, strict=True)] for row in rows)
        input_ids = tokenizer([" ".join([task.prefix, *row]) for row in fields]).input_ids
        options = {
            "max_batch_size": PEER_BATCH_TOKENS,
            "batch_type": "tokens",
            "beam_size": 1,
            "max_decoding_length": 1,
        }
        translator.translate_batch(list(map(tokenizer.convert_ids_to_tokens, input_ids)), **options)

    texts = load_encoded_task(harness.model, harness.data, harness.task, ROW_COUNT)[0].train.texts
    rows = compare_predictors(harness, run.predict, translate_rows, list(zip(*texts, strict=True)))
    print_table(f"`predict` on {harness.task}, beside CTranslate2 in int8", HEADER, rows)


def measure_encoder(harness: Harness) -> None:
    """The peer only embeds the texts."""
    run = train_briefly(harness, model=SENTENCE_MODEL, tasks="cola")
    peer = SentenceTransformer(
        SENTENCE_MODEL, device=harness.device.type, model_kwargs={"dtype": harness.compute_dtype}
    )
    texts = load_encoded_task(harness.model, harness.data, harness.task, ROW_COUNT)[0].train.texts[0]
    rows = compare_predictors(harness, run.predict, peer.encode, texts)
    print_table(f"`predict` on {SENTENCE_MODEL}, beside sentence-transformers", HEADER, rows)
