"""Chooses the backbone for --train-file, by a cross-validated probe on a sample of its training rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from dist_glue.config.settings import DEFAULT_MODEL, Settings
from dist_glue.data.encoding import MULTILINGUAL_MODEL, TokenizedDataset, describe_unreadable
from dist_glue.data.examples import Examples, TaskData
from dist_glue.data.fingerprint import compute_data_fingerprint
from dist_glue.data.folds import split_folds
from dist_glue.distributed.context import DistributedContext
from dist_glue.errors import MemoryLimitError, UserError
from dist_glue.methods.pooled.base import PooledRows
from dist_glue.methods.pooled.logistic_regression import fit_logistic_regression
from dist_glue.methods.resolution import create_method, create_recipe
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.pooled_outputs import compute_pooled_outputs
from dist_glue.objectives.base import Objective
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.runtime.hardware import resolve_compute_dtype
from dist_glue.utils.console import Console

SENTENCE_MODEL = "sentence-transformers/all-mpnet-base-v2"
# The second size is used only if the first leaves the choice open.
SAMPLE_SIZES = (160, 400)
ROWS_PER_CLASS = 8  # a sample keeps only the largest classes, so that each has about this many rows
MAX_LENGTH = 96
# In standard errors: the lead that overrides DEFAULT_MODEL, and the lead that ends the comparison early.
REQUIRED_LEAD, DECISIVE_LEAD = 1.5, 2.5
BOOTSTRAP_COUNT = 200
# English has about 4 characters for each of SENTENCE_MODEL's tokens, and other languages 3 or fewer.
MIN_ENGLISH_CHARACTERS_PER_TOKEN = 3.2

ModelCheck = Callable[[PretrainedWeights], object]  # raises if the job can't run on that model


@dataclass(frozen=True)
class Comparison:
    scores: dict[str, float]  # by model name
    best_model: str
    lead: float  # of `best_model` over the first model, in standard errors
    row_count: int


def choose_backbone(
    variants: list[Settings],
    data: TaskData,
    distributed: DistributedContext,
    stored_runs: StoredRuns,
    console: Console,
    check_model: ModelCheck,
) -> tuple[str, str | None]:
    """A collective. Return the model's name, and the reason unless nothing else was considered."""
    if variants[0].recipe == "paper":
        return DEFAULT_MODEL, None
    loader = CandidateLoader(variants, data, distributed, console, check_model)
    stored = distributed.broadcast(stored_runs.find_model_choice(compute_data_fingerprint(data), data.task.name))
    if stored and _find_flag_error(variants, data, PretrainedWeights(stored[0])) is None:
        console.log_info(f"Backbone: {stored[0]}, as the stored runs of these rows use it")
        return stored
    candidates = loader.load_readers()
    if len(candidates) > 1:
        console.log_info(f"Choosing the backbone among {', '.join(candidates)}. --model skips this")
        model, reason = _compare_candidates(
            candidates, data, distributed, resolve_compute_dtype(variants[0].precision, distributed.device)
        )
    elif (model := next(iter(candidates))) == MULTILINGUAL_MODEL:
        reason = "the English models can't read this text"
    else:
        reason = "it is the only candidate that suits these flags and can read this text"
    console.log_info(f"Backbone: {model}, as {reason}")
    return model, reason


def _find_flag_error(variants: list[Settings], data: TaskData, pretrained: PretrainedWeights) -> UserError | None:
    backbone, row_count = pretrained.backbone, len(data.train)
    try:
        for settings in (replace(variant, model=pretrained.name) for variant in variants):
            method = create_method(settings, backbone)
            create_recipe(settings, settings.method[0], method, backbone, data.task.objective, row_count, row_count)
    except UserError as error:
        return error
    return None


@dataclass
class CandidateLoader:
    variants: list[Settings]
    data: TaskData
    distributed: DistributedContext
    console: Console
    check_model: ModelCheck
    errors: list[UserError] = field(default_factory=list)

    def load_readers(self) -> dict[str, PretrainedWeights]:
        """Add the multilingual model for text that isn't English, and then drop the models that can't read it."""
        if not (candidates := self._load_candidate(DEFAULT_MODEL) | self._load_candidate(SENTENCE_MODEL)):
            limit_errors = [error for error in self.errors if isinstance(error, MemoryLimitError)]
            raise min(limit_errors, key=lambda error: error.required_bytes) if limit_errors else self.errors[0]
        sample = self.data.train.select_rows(self.data.train_quantiles.argsort()[: SAMPLE_SIZES[-1]])
        datasets = {name: _encode_sample(pretrained, self.data, sample) for name, pretrained in candidates.items()}
        readers = {name: candidates[name] for name, dataset in datasets.items() if _is_readable(dataset)}
        is_english = len(readers) == len(candidates)
        if is_english and SENTENCE_MODEL in candidates:
            texts = [text[:MAX_LENGTH] for column in sample.texts for text in column]
            input_ids = candidates[SENTENCE_MODEL].tokenizer(texts, add_special_tokens=False).input_ids
            is_english = sum(map(len, texts)) >= MIN_ENGLISH_CHARACTERS_PER_TOKEN * sum(map(len, input_ids))
        if not is_english:
            readers |= self._load_candidate(MULTILINGUAL_MODEL)
        return readers or candidates

    def _load_candidate(self, name: str) -> dict[str, PretrainedWeights]:
        """Return nothing if a rank can't download the model, if a flag is not valid for it, or if it doesn't fit."""
        try:
            pretrained = PretrainedWeights(name)
            error = _find_flag_error(self.variants, self.data, pretrained) or self._find_memory_error(pretrained)
        except UserError as download_error:
            self.console.log_warning(f"{download_error}. The backbone is chosen among the others")
            error = download_error
        if self.distributed.reduce_any(error is not None):
            self.errors.append(error or UserError(f"another rank can't download {name}"))
            return {}
        return {name: pretrained}

    def _find_memory_error(self, pretrained: PretrainedWeights) -> UserError | None:
        try:
            self.check_model(pretrained)
        except UserError as error:
            return error
        return None


def _is_readable(dataset: TokenizedDataset) -> bool:
    """A few unreadable rows, such as emoji alone, don't disqualify a model."""
    is_mostly_readable = dataset.unreadable_rows.mean() < 0.05
    return is_mostly_readable and not describe_unreadable("", [replace(dataset, unreadable_rows=np.zeros(0, bool))])


def _encode_sample(pretrained: PretrainedWeights, data: TaskData, sample: Examples) -> TokenizedDataset:
    return pretrained.encode_texts(data.task, sample.texts, MAX_LENGTH, "longest")


def _select_sample(data: TaskData, size: int) -> np.ndarray:
    strata = data.task.objective.stratify_rows(data.train.labels, 1)
    counts = np.bincount(strata)
    largest = (-counts).argsort(kind="stable")
    stratum_count = max(size // ROWS_PER_CLASS, counts[largest].cumsum().searchsorted(size) + 1)
    rows = np.flatnonzero(np.isin(strata, largest[:stratum_count]))
    return rows[data.train_quantiles[rows].argsort(kind="stable")[:size]]


def _compare_candidates(
    candidates: dict[str, PretrainedWeights],
    data: TaskData,
    distributed: DistributedContext,
    compute_dtype: torch.dtype,
) -> tuple[str, str]:
    """The first candidate is the largest, and gains the most from training, so another must lead it clearly."""
    vectors: dict[str, dict[int, torch.Tensor]] = {name: {} for name in candidates}  # by row
    for size in SAMPLE_SIZES:
        rows = _select_sample(data, size)
        for name, pretrained in candidates.items():
            rank_rows = np.setdiff1d(rows, list(vectors[name]))[distributed.rank :: distributed.world_size].astype(int)
            dataset = _encode_sample(pretrained, data, data.train.select_rows(rank_rows))
            outputs = compute_pooled_outputs(pretrained, dataset, distributed.device, compute_dtype)
            for gathered_rows, gathered_outputs in distributed.all_gather((rank_rows, outputs)):
                vectors[name] |= zip(gathered_rows.tolist(), gathered_outputs, strict=True)
        matrices = {name: torch.stack([by_row[row] for row in rows.tolist()]) for name, by_row in vectors.items()}
        quantiles = data.train_quantiles[rows]
        comparison = _score_candidates(data.task.objective, matrices, data.train.labels[rows], quantiles)
        comparison = Comparison(**distributed.broadcast(vars(comparison)))
        if comparison.lead >= DECISIVE_LEAD or len(rows) == len(data.train):
            break
    first_model = next(iter(candidates))
    scores = ", ".join(f"{score:.1f} on {name}" for name, score in comparison.scores.items())
    summary = f"a cross-validated probe on {comparison.row_count:,} training rows scores {scores}"
    if comparison.lead >= REQUIRED_LEAD or comparison.best_model == first_model:
        return comparison.best_model, summary
    return first_model, f"{summary}; that lead is within noise, and the larger model gains more from training"


def _score_candidates(
    objective: Objective, vectors: dict[str, torch.Tensor], labels: np.ndarray, quantiles: np.ndarray
) -> Comparison:
    # The sample has the lowest quantiles, so they are spread over the folds again.
    distinct, ranks = np.unique(quantiles, return_inverse=True)
    folds = split_folds(ranks / len(distinct), min_row_count=len(labels))
    if not folds:
        return Comparison(dict.fromkeys(vectors, 0.0), next(iter(vectors)), 0.0, len(labels))
    targets, labels = torch.from_numpy(objective.compute_targets(labels)), labels[np.concatenate(folds)]
    resamples = [
        np.arange(len(labels)),
        *np.random.RandomState(0).randint(len(labels), size=(BOOTSTRAP_COUNT, len(labels))),
    ]
    scores = {}
    for name, matrix in vectors.items():
        probabilities = fit_logistic_regression(objective, PooledRows(matrix, targets, folds)).held_out_probabilities
        calibrated = objective.fit_calibration(probabilities, labels, is_balanced=False)
        predictions = calibrated.decode_predictions(calibrated.calibrate(probabilities))
        scores[name] = np.array(
            [objective.compute_metrics(labels[rows], predictions[rows])["score"] for rows in resamples]
        )
    best_model = max(scores, key=lambda name: scores[name][0])
    differences = scores[best_model] - next(iter(scores.values()))
    lead = differences[0] / max(differences[1:].std(), 1e-9)
    return Comparison({name: float(values[0]) for name, values in scores.items()}, best_model, float(lead), len(labels))
