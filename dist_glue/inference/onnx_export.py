"""Exports a run's own modules as one ONNX graph, and checks it against the run."""

import json
import logging
import shlex
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers, processors
from torch import Tensor, nn

from dist_glue.data.encoding import InputTemplate
from dist_glue.data.packing import PackedBatch
from dist_glue.data.padded_layout import PaddedLayout
from dist_glue.data.splits import load_task
from dist_glue.data.task_names import SAMPLE
from dist_glue.errors import UserError
from dist_glue.features.loader import FeatureLoader
from dist_glue.features.taps import compute_features
from dist_glue.inference.saved_run import SavedRun

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
MODEL_FILE, TOKENIZER_FILE = "model.onnx", "tokenizer.json"
TRACED_SHAPE = (3, 7)
CHECKED_ROW_COUNTS = (1, 12)
TOLERANCE = 1e-3


def require_packages() -> None:
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *PACKAGES])
        note = ". onnxruntime has no build for Python 3.15 yet, so use 3.14" * (sys.version_info >= (3, 15))
        raise UserError(f"--format onnx needs {', '.join(missing)}. Run `{command}`{note}")


class ServingModel(nn.Module):
    """The run's backbone, network and calibration, on the padded batches that a tokenizer returns."""

    def __init__(self, run: SavedRun, template: InputTemplate) -> None:
        super().__init__()
        loader, self.network, self.objective = run.predictor.loader, run.predictor.network, run.task.objective
        self.extractor = loader.extractor if isinstance(loader, FeatureLoader) else None
        self.backbone_model = self.extractor.load_model() if self.extractor else None
        self.template = template

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Left padding is moved to the right.
        positions = torch.arange(input_ids.shape[1])
        indices = torch.minimum(positions + attention_mask.argmax(1, keepdim=True), positions[-1:])
        input_ids = self._add_token_types(input_ids.gather(1, indices))
        batch = PackedBatch(input_ids.flatten(), PaddedLayout(positions < attention_mask.sum(1, keepdim=True)))
        if self.extractor and self.backbone_model:
            features = compute_features(self.backbone_model, batch, self.extractor.output_prefix, self.extractor.config)
            return self.objective.compute_calibrated_probabilities(self.network(features))
        return self.objective.compute_calibrated_probabilities(self.network(batch))

    def _add_token_types(self, input_ids: Tensor) -> Tensor:
        """A pair's second text follows the last special token of type 0."""
        if not (offset := self.template.text_offsets[-1]):
            return input_ids
        special_ids = [token_id for prefix in self.template.prefixes for token_id in prefix if token_id < offset]
        is_separator = (input_ids == special_ids[-1]).long()
        return input_ids + offset * (is_separator.cumsum(1) - is_separator >= special_ids.count(special_ids[-1]))


def write_onnx_files(run: SavedRun, output_directory: Path) -> None:
    """`run` must be loaded in fp32, on the CPU."""
    pretrained, objective = run.pretrained, run.task.objective
    template = pretrained.backbone.create_input_template(run.task, pretrained.tokenizer)
    _create_tokenizer(run, template).save(str(output_directory / TOKENIZER_FILE))
    task = {"columns": run.task.columns, "labels": objective.output_values, "max_length": run.recipe.max_length}
    (output_directory / "task.json").write_text(json.dumps(task | objective.describe_decoding(), indent=1))
    _trace_model(run, template).save(output_directory / MODEL_FILE)
    _check_outputs(run, output_directory)


def _create_tokenizer(run: SavedRun, template: InputTemplate) -> Tokenizer:
    """Return one that applies the run's template, truncation and padding itself."""
    source, vocab_size = run.pretrained.tokenizer, run.pretrained.backbone.vocab_size
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    steps = [normalizers.Strip(), *[normalizers.Lowercase()] * template.lowercases]
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    special_ids = [[token_id % vocab_size for token_id in ids] for ids in (*template.prefixes, template.suffix)]
    special_tokens = [
        {"id": f"part{index}", "ids": ids, "tokens": list(map(tokenizer.id_to_token, ids))}
        for index, ids in enumerate(special_ids)
    ]
    has_pairs = len(template.prefixes) == 2
    single, pair = ("part0 $A part2", "part0 $A part1 $B part2") if has_pairs else ("part0 $A part1", None)
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, special_tokens)
    tokenizer.enable_truncation(run.recipe.max_length)
    tokenizer.enable_padding(pad_id=source.pad_token_id or 0, pad_token=source.pad_token or tokenizer.id_to_token(0))
    return tokenizer


def _trace_model(run: SavedRun, template: InputTemplate) -> torch.onnx.ONNXProgram:
    model = ServingModel(run, template).eval().requires_grad_(False)
    inputs = (torch.ones(TRACED_SHAPE, dtype=torch.long), torch.ones(TRACED_SHAPE, dtype=torch.long))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                model,
                inputs,
                input_names=["input_ids", "attention_mask"],
                output_names=["probabilities"],
                dynamic_shapes=[{0: "rows", 1: "tokens"}] * 2,
                # The optimizer removes small additive constants, such as an epsilon. ONNX Runtime optimizes on load.
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch can't export {run.record.method} on {run.record.model} to ONNX: {reason}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _check_outputs(run: SavedRun, output_directory: Path) -> None:
    """Serve the written files as a user would, on other shapes than the traced one."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session = onnxruntime.InferenceSession(output_directory / MODEL_FILE, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(str(output_directory / TOKENIZER_FILE))
    # Short enough that a pair is not truncated, where the tokenizer may split an odd budget the other way.
    word_count = max(1, run.recipe.max_length // 16)
    texts = [" ".join(text.split()[:word_count]) for text in load_task(SAMPLE, "", ("dev",), None, 1).train.texts[0]]
    for row_count in CHECKED_ROW_COUNTS:
        columns = tuple(texts[index * row_count :][:row_count] for index in range(len(run.task.prompts)))
        encodings = tokenizer.encode_batch(list(zip(*columns, strict=True)) if len(columns) == 2 else columns[0])
        input_ids, mask = (np.array([getattr(row, name) for row in encodings]) for name in ("ids", "attention_mask"))
        (probabilities,) = session.run(None, {"input_ids": input_ids, "attention_mask": mask})
        if not (error := np.abs(probabilities - run.compute_probabilities(columns)).max()) <= TOLERANCE:
            raise UserError(f"the ONNX model's probabilities differ from the run's by {error:.2g}, over {TOLERANCE}")
