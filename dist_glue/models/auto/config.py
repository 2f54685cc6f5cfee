"""Reads a model's configuration files, and rejects a model that can't be a backbone."""

import json
import warnings
from typing import Any

import transformers

from dist_glue.errors import UserError
from dist_glue.models.auto.architecture import trace_architecture
from dist_glue.models.auto.backbone import AutoBackbone, SentenceConfig
from dist_glue.models.auto.pooling import POOLING_FUNCTIONS
from dist_glue.models.model_files import ModelFiles

UNHASHED_FIELDS = ("transformers_version", "_name_or_path")
# sentence-transformers' earlier keys, without `pooling_mode_`. The head normalizes, so the last one equals the mean.
POOLING_MODE_BY_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "mean_sqrt_len_tokens": "mean"}


def load_auto_backbone(files: ModelFiles, fields: dict[str, Any]) -> AutoBackbone:
    """`fields` is the content of config.json."""
    model_type = fields.get("model_type")
    try:
        config = _create_config(fields)
        with warnings.catch_warnings(action="ignore"):
            architecture = trace_architecture(config)
    except Exception as error:  # a model that takes other inputs can raise anything
        reason = error if isinstance(error, UserError) else f"a trial run raised {type(error).__name__}: {error}"
        raise UserError(
            f"--model {files.name}, of type {model_type!r}, can't be a backbone: {' '.join(str(reason).split())[:300]}"
        ) from None
    hashed_fields = {name: value for name, value in fields.items() if name not in UNHASHED_FIELDS}
    return AutoBackbone(config, json.dumps(hashed_fields, sort_keys=True), architecture, _load_sentence_config(files))


def _create_config(fields: dict[str, Any]) -> Any:
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" in fields:
            raise UserError("it needs its repository's own code, which is never run")
        raise UserError(f"transformers {transformers.__version__} doesn't know that type")
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(dict(fields))
    if getattr(config, "is_encoder_decoder", False):
        raise UserError("it is an encoder-decoder, and T5 is the only one supported")
    if config.get_text_config() is not config or not hasattr(config, "vocab_size"):
        raise UserError("it is not a text-only model")
    if fields.get("quantization_config"):
        raise UserError("its weights are quantized. Use the original weights, with --backbone-bits 8")
    return config


def _load_sentence_config(files: ModelFiles) -> SentenceConfig:
    modules = files.read_json("modules.json", list) or []
    paths = [module["path"] for module in modules if module.get("type", "").endswith(".Pooling")]
    if not paths:
        return SentenceConfig()
    filename = f"{paths[0]}/config.json"
    if (pooling := files.read_json(filename, dict)) is None:
        raise files.create_missing_error(filename)
    flags = [key.removeprefix("pooling_mode_") for key, value in pooling.items() if "_mode_" in key and value]
    modes = pooling.get("pooling_mode") or [POOLING_MODE_BY_FLAG.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in POOLING_FUNCTIONS:
        raise UserError(f"--model {files.name} pools by {mode!r}, which is not one of {', '.join(POOLING_FUNCTIONS)}")
    tokenization = files.read_json("sentence_bert_config.json", dict) or {}
    return SentenceConfig(mode, tokenization.get("max_seq_length"), bool(tokenization.get("do_lower_case")))
