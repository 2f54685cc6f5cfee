"""A pretrained model on the hub or in a directory, read one tensor at a time so that no rank holds all of it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
import xxhash
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset, encode_texts
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError
from dist_glue.models.auto.config import load_auto_backbone
from dist_glue.models.backbone import Backbone
from dist_glue.models.model_files import CONFIG_FILE, ModelFiles, PinnedFile
from dist_glue.models.t5.backbone import T5Backbone
from dist_glue.models.t5.blocks import ACTIVATIONS
from dist_glue.models.t5.config import T5ModelConfig
from dist_glue.models.tensor_files import FileTensor, index_tensors
from dist_glue.models.tokenizer import load_tokenizer
from dist_glue.models.weights import Weights

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def _load_backbone(files: ModelFiles) -> tuple[Backbone, Any]:
    """Return the backbone, and transformers' configuration of it."""
    if (fields := files.read_json(CONFIG_FILE, dict)) is None:
        raise UserError(f"--model {files.name} has no {CONFIG_FILE}. Give a model's hub name or its directory")
    match fields.get("model_type"):
        case "t5":
            config = transformers.T5Config.from_dict(fields)
        case "mt5":  # T5 v1.1's architecture
            config = transformers.MT5Config.from_dict(fields | {"scale_decoder_outputs": False})
        case _:
            backbone = load_auto_backbone(files, fields)
            return backbone, backbone.config
    t5_config = T5ModelConfig.from_config(config)
    if t5_config.activation not in ACTIVATIONS:
        raise UserError(
            f"--model {files.name} uses the activation {t5_config.activation!r}, not one of {tuple(ACTIVATIONS)}"
        )
    return T5Backbone(t5_config), config


class PretrainedWeights(Weights):
    """The constructor reads only the configuration. Weights are downloaded on first use.

    `revision` selects a hub commit, by default the latest. It is ignored for a directory.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        transformers.logging.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
        self.name = name
        self._files = ModelFiles(name, revision)
        self.revision = self._files.revision
        backbone, self.config = _load_backbone(self._files)
        super().__init__(backbone)

    def encode_texts(
        self, task: Task, texts: tuple[list[str], ...], max_length: int, truncation: str
    ) -> TokenizedDataset:
        template = self.backbone.create_input_template(task, self.tokenizer)
        return encode_texts(template, texts, self.tokenizer, max_length, truncation)

    @property
    def location(self) -> str:
        """The hub name, or the directory's absolute path."""
        return self.name if self.revision else str(self._files.directory.resolve())

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer_and_fingerprint[0]

    @property
    def tokenizer_fingerprint(self) -> str:
        """Covers the vocabulary with its scores or merges, the normalizer, the pre-tokenizer and the special ids."""
        return self._tokenizer_and_fingerprint[1]

    @cached_property
    def _tokenizer_and_fingerprint(self) -> tuple[Any, str]:
        return load_tokenizer(self._files, self.config, self.backbone.vocab_size)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the architecture, the vocabulary and every byte of the weights, but not their location."""
        architecture = self.backbone.format_architecture()
        digest = xxhash.xxh3_128(f"({architecture}, {sorted(self.tokenizer.get_vocab().items())})".encode())
        self._sources  # noqa: B018 (rejects a damaged file before any is hashed)
        for path in sorted(self.paths):
            digest.update(self._pinned_files[path].compute_digest())
        return digest.hexdigest()

    @cached_property
    def head_name(self) -> str:
        head, embedding_name = self.backbone.language_head, self.backbone.embedding_name
        if head is None or head.untied_name not in self._sources:
            return embedding_name
        if not head.is_tied:
            return head.untied_name
        head_source, embedding_source = self._sources[head.untied_name], self._sources[embedding_name]
        assert isinstance(head_source, FileTensor) and isinstance(embedding_source, FileTensor)
        is_equal = head_source == embedding_source or head_source.has_equal_values(embedding_source)
        return embedding_name if is_equal else head.untied_name

    def load_tensor(self, name: str) -> Tensor:
        return self._read_tensor(name).contiguous().float()

    def load_rows(self, name: str, indices: Sequence[int] | Tensor) -> Tensor:
        source = self._find_row_source(name)
        return (
            source.read_rows(torch.as_tensor(indices).tolist()).float() if source else super().load_rows(name, indices)
        )

    def iterate_chunks(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        source = self._find_row_source(name)
        return source.iterate_chunks() if source else iter([(slice(None), self._read_tensor(name))])

    def check_shape(self, name: str) -> None:
        if isinstance(source := self._sources[name], FileTensor):
            self._require_shape(name, source.location.shape)

    def start_readahead(self, name: str) -> None:
        if isinstance(source := self._sources[name], FileTensor):
            source.start_readahead()

    def _read_tensor(self, name: str) -> Tensor:
        self.check_shape(name)
        source = self._sources[name]
        tensor = source.read_tensor() if isinstance(source, FileTensor) else source()
        self._require_shape(name, tuple(tensor.shape))
        return tensor.T if name in self.backbone.transposed_names else tensor

    def _find_row_source(self, name: str) -> FileTensor | None:
        """Return None unless each of the tensor's rows is contiguous in its file."""
        self.check_shape(name)
        source = self._sources[name]
        is_row_major = isinstance(source, FileTensor) and source.is_contiguous
        return source if is_row_major and name not in self.backbone.transposed_names else None  # type: ignore[return-value]

    def _require_shape(self, name: str, stored_shape: tuple[int, ...]) -> None:
        shape = stored_shape[::-1] if name in self.backbone.transposed_names else stored_shape
        if shape != (expected_shape := self.tensor_shapes[name]):
            raise UserError(
                f"--model {self.name}: tensor {name} has shape {shape}; {CONFIG_FILE} requires {expected_shape}"
            )

    @cached_property
    def paths(self) -> list[Path]:
        for filename in WEIGHT_FILES:
            if path := self._files.find_file(filename):
                return [path]
            if (index := self._files.read_json(index_name := f"{filename}.index.json", dict)) is not None:
                if not (weight_map := index.get("weight_map")):
                    raise UserError(f"{self._files.directory / index_name} is damaged: it lacks the key 'weight_map'")
                return [self._find_shard(shard_name) for shard_name in sorted(set(weight_map.values()))]
        raise self._files.create_missing_error(f"weights ({' or '.join(WEIGHT_FILES)})")

    def _find_shard(self, filename: str) -> Path:
        """Every shard is required: without the head's, the embedding would be used as the head."""
        if path := self._files.find_file(filename):
            return path
        raise self._files.create_missing_error(f"shard {filename}")

    @cached_property
    def _pinned_files(self) -> dict[Path, PinnedFile]:
        return {path: PinnedFile(path) for path in self.paths}

    @cached_property
    def _sources(self) -> dict[str, FileTensor | Callable[[], Tensor]]:
        """By tensor name: the tensor in its file, or the function that computes it from those in the files."""
        tensors = {key: tensor for file in self._pinned_files.values() for key, tensor in index_tensors(file).items()}
        sources: dict[str, FileTensor | Callable[[], Tensor]] = {
            name: tensors[key] for name, key in self.backbone.map_checkpoint_keys(tensors).items()
        }
        if not self.backbone.tensor_shapes.keys() <= sources.keys():
            sources |= self.backbone.create_converters({key: tensor.read_tensor for key, tensor in tensors.items()})
        if missing := [name for name in self.backbone.tensor_shapes if name not in sources]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise UserError(f"--model {self.name} is incomplete: its weights lack {missing[0]}{others}")
        return sources
