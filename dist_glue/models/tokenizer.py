"""Loads a model's tokenizer, and fingerprints its definition."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import xxhash

from dist_glue.errors import UserError
from dist_glue.models.model_files import ModelFiles

TOKENIZER_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "spiece.model"
# What older models have in place of tokenizer.json.
VOCABULARY_FILES = (
    SENTENCEPIECE_FILE,
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "spm.model",
    "tokenizer.model",
)
MERGES_FILE = "merges.txt"  # accompanies vocab.json
T5_MODEL_TYPES = ("t5", "mt5")
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
OPTIONAL_FILES = (TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json")
# The other sections of tokenizer.json (padding, truncation, decoder) don't affect our token ids.
HASHED_SECTIONS = ("added_tokens", "normalizer", "pre_tokenizer", "model")


def load_tokenizer(files: ModelFiles, config: Any, vocab_size: int) -> tuple[Any, str]:
    """Return the tokenizer of the model with this `config`, and its fingerprint."""
    path = _find_vocabulary_file(files)
    try:
        definition = _read_definition(path)
        if config.model_type in T5_MODEL_TYPES:
            tokenizer = _load_t5_tokenizer(files, config, definition)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                files.directory, config=config, trust_remote_code=False
            )
            definition["pair"] = tokenizer("a", "b").input_ids  # T5's template doesn't use the post-processor
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"--model {files.name}: can't load the tokenizer from {path.name}: {reason}") from None
    if (token_count := max(tokenizer.get_vocab().values()) + 1) > vocab_size:
        raise UserError(
            f"--model {files.name}: the tokenizer has {token_count:,} tokens, but config.json has "
            f"vocab_size={vocab_size}. Use the model's own tokenizer, or resize the model's embedding"
        )
    return tokenizer, _compute_fingerprint(definition, tokenizer)


def _load_t5_tokenizer(files: ModelFiles, config: Any, definition: dict[str, Any]) -> Any:
    # T5Tokenizer rebuilds every vocabulary as a Unigram model. Only that model stores its vocabulary as a list.
    is_unigram = "model" not in definition or isinstance(definition["model"]["vocab"], list)
    tokenizer_class = transformers.T5Tokenizer if is_unigram else transformers.TokenizersBackend
    tokenizer = tokenizer_class.from_pretrained(files.directory)
    if tokenizer.eos_token is None:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(config.eos_token_id)
    return tokenizer


def _find_vocabulary_file(files: ModelFiles) -> Path:
    # tokenizer.json is downloaded last, so a cached tokenizer is complete and needs no request.
    if not (files.is_on_disk(TOKENIZER_FILE) and files.is_on_disk(TOKENIZER_CONFIG_FILE)):
        for filename in OPTIONAL_FILES:
            files.find_file(filename)
    for filename in (TOKENIZER_FILE, *VOCABULARY_FILES):
        if (path := files.find_file(filename)) and (filename != "vocab.json" or files.find_file(MERGES_FILE)):
            return path
    # Without a vocabulary file, transformers silently creates an empty tokenizer.
    raise files.create_missing_error(f"tokenizer ({TOKENIZER_FILE} or a vocabulary file)")


def _read_definition(path: Path) -> dict[str, Any]:
    """Read from the file, because the library's serialization of a loaded tokenizer varies with its version."""
    if path.name != TOKENIZER_FILE:
        return {"sentencepiece": xxhash.xxh3_128_hexdigest(path.read_bytes())}
    sections = json.loads(path.read_text(encoding="utf-8"))
    model = sections["model"]
    if isinstance(model["vocab"], list):  # saving again can change a score's last float64 digit
        model["vocab"] = [(piece, float(np.float32(score))) for piece, score in model["vocab"]]
    if "merges" in model:  # stored as "a b" or as ["a", "b"]
        model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    return {name: sections.get(name) for name in HASHED_SECTIONS}


def _compute_fingerprint(definition: dict[str, Any], tokenizer: Any) -> str:
    configured = {  # what the optional files can change
        "special_ids": [tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id],
        "added_vocabulary": tokenizer.get_added_vocab(),
        "split_special_tokens": tokenizer.split_special_tokens,
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(definition | configured, sort_keys=True).encode())
