"""Exports a run as a transformers model, a peft adapter or an ONNX model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dist_glue.errors import UserError
from dist_glue.inference.model_card import MODEL_CARD_FILE, format_model_card
from dist_glue.inference.onnx_export import require_packages, write_onnx_files
from dist_glue.inference.saved_run import SavedRun
from dist_glue.methods.base import Network
from dist_glue.methods.peft.bitfit import BiasLayer, BiasNetwork
from dist_glue.methods.peft.lora import Lora, LoraLayer
from dist_glue.models.layers import RMSNorm
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.objectives.linear_head import LinearHead
from dist_glue.objectives.verbalizer import VerbalizerHead
from dist_glue.runs.checkpoints import write_safetensors

HEAD_FILE = "head.safetensors"
EXPORTABLE_METHODS = ("full", "lora", "bitfit")


@torch.no_grad()
def export_run(run: SavedRun, output_directory: Path) -> None:
    if run.record.method not in EXPORTABLE_METHODS:
        raise UserError(
            f"a {run.record.method} run can't be exported: transformers' model has no parameters for its weights. "
            f"Exportable methods: {', '.join(EXPORTABLE_METHODS)}. For any method, use --format onnx"
        )
    if WEIGHT_FORMATS[run.recipe.backbone_bits].is_quantized:
        raise UserError("this run was trained against the 8-bit backbone, which transformers doesn't support")
    _check_output_directory(output_directory)
    objective, pretrained = run.task.objective, run.pretrained
    has_linear_head = run.method.has_linear_head(pretrained.backbone, objective)
    if not has_linear_head and objective.create_verbalizer(pretrained.tokenizer).uses_class_vectors:
        raise UserError(
            "this run's labels have equal first tokens, so it predicts with class vectors, which "
            "transformers' T5 lacks. Train with --labels digits, or with labels that begin with different words"
        )
    network = run.predictor.network.cpu()
    del run.predictor  # its CUDA graphs refer to the weights' former GPU addresses
    with _fill_directory(output_directory):
        _write_files(run, network, output_directory)


def export_onnx(run: SavedRun, output_directory: Path) -> None:
    require_packages()
    _check_output_directory(output_directory)
    with _fill_directory(output_directory):
        write_onnx_files(run, output_directory)
        _write_model_card(run, "onnx", output_directory)


def _check_output_directory(output_directory: Path) -> None:
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} is not an empty directory")


@contextmanager
def _fill_directory(output_directory: Path) -> Iterator[None]:
    was_created = not output_directory.exists()
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException as error:
        for path in output_directory.iterdir():  # it was empty, and a partial export would block the retry
            path.unlink()
        if was_created:
            output_directory.rmdir()
        if isinstance(error, OSError):
            raise UserError(f"can't export to {output_directory}: {error}") from None
        raise


def _write_files(run: SavedRun, network: Network, output_directory: Path) -> None:
    is_model = run.record.method == "full"
    (_write_model if is_model else _write_adapter)(run, network, output_directory)
    _write_model_card(run, "transformers" if is_model else "peft", output_directory)
    run.pretrained.tokenizer.save_pretrained(output_directory)
    (output_directory / "task.json").write_text(json.dumps(_describe_task(run, network), indent=1))
    if isinstance(head := network.head, LinearHead):
        tensors = {"weight": head.weight * head.logit_scale, "bias": head.bias * head.logit_scale}
        write_safetensors(output_directory / HEAD_FILE, tensors, {"format": "pt"})


def _write_model_card(run: SavedRun, library_name: str, output_directory: Path) -> None:
    (output_directory / MODEL_CARD_FILE).write_text(format_model_card(run.record, library_name), encoding="utf-8")


def _describe_task(run: SavedRun, network: Network) -> dict[str, Any]:
    task, backbone, tokenizer = run.task, run.pretrained.backbone, run.pretrained.tokenizer
    objective, template = task.objective, backbone.create_input_template(task, tokenizer)
    description: dict[str, Any] = {"columns": task.columns}
    if template.prompts:
        prompts = zip(template.prompts, task.columns, strict=True)
        description = {"input": " ".join(f"{text.strip()} {{{column}}}" for text, column in prompts).strip()}
    if isinstance(network.head, VerbalizerHead):
        token_ids = objective.create_verbalizer(tokenizer).label_token_ids
        description["label_tokens"] = list(zip(objective.output_values, token_ids, strict=True))
    else:
        description |= {
            "labels": objective.output_values,
            "pooling": backbone.pooling_mode,
            "max_length": run.recipe.max_length,
        }
    return description | (objective.get_calibration() if run.record.calibration else {})


def _write_model(run: SavedRun, network: Network, output_directory: Path) -> None:
    pretrained, tensors = run.pretrained, {}
    for module in network.modules():
        module_name = getattr(module, "tensor_name", None)
        for attribute, parameter in module.named_parameters(recurse=False) if module_name is not None else ():
            is_transposed = attribute == "weight" and module_name in pretrained.backbone.transposed_names
            key = f"{module_name}.{attribute}".removeprefix(".")
            tensors[key] = parameter.T.contiguous() if is_transposed else parameter
    write_safetensors(output_directory / "model.safetensors", tensors, {"format": "pt"})
    pretrained.config.save_pretrained(output_directory)


def _write_adapter(run: SavedRun, network: Network, output_directory: Path) -> None:
    has_biases = any(isinstance(layer, BiasLayer) for layer in network.modules())
    tensors, config = (_convert_biased_adapter if has_biases else _convert_lora_adapter)(run, network)
    write_safetensors(output_directory / "adapter_model.safetensors", tensors, {"format": "pt"})
    pretrained = run.pretrained
    source = {"base_model_name_or_path": pretrained.location, "revision": pretrained.revision}
    config = {"peft_type": "LORA", **pretrained.backbone.peft_config, **source, **config}
    (output_directory / "adapter_config.json").write_text(json.dumps(config, indent=1))


def _convert_lora_adapter(run: SavedRun, network: Network) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return peft's tensors and configuration."""
    method = run.method
    assert isinstance(method, Lora)
    layers = {str(layer.base_layer.tensor_name): layer for layer in network.modules() if isinstance(layer, LoraLayer)}
    tensors: dict[str, Tensor] = {
        f"base_model.model.{name}.{factor}.weight": getattr(layer, factor)
        for name, layer in layers.items()
        for factor in ("lora_A", "lora_B")
    }
    config = {"r": method.rank, "lora_alpha": method.alpha, "lora_dropout": run.recipe.dropout}
    return tensors, config | {"target_modules": list(layers)}


def _convert_biased_adapter(run: SavedRun, network: Network) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """peft's LoRA supports a bias on any linear layer. A norm's bias is folded into the linear layers after it."""
    pretrained, backbone = run.pretrained, run.pretrained.backbone
    layers = {layer.tensor_name: layer for layer in network.modules() if isinstance(layer, BiasLayer)}
    head = backbone.language_head
    norm_by_linear = head.input_norm_names if head else {}
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}
    config: dict[str, Any] = {"lora_bias": True, "r": 1, "lora_alpha": 1, "rank_pattern": ranks, "alpha_pattern": ranks}

    def add_layer(name: str, weight: Tensor, bias: Tensor, input_bias: Tensor | None, inner_layer: object) -> None:
        down, up = torch.zeros(1, weight.shape[1]), torch.zeros(len(weight), 1)
        if isinstance(inner_layer, LoraLayer):
            down, up = inner_layer.lora_A, inner_layer.lora_B * inner_layer.scaling
            ranks[name] = len(down)
        if input_bias is not None:
            bias = bias + weight @ input_bias + up @ (down @ input_bias)
        parts = {"lora_A.weight": down, "lora_B.weight": up, "lora_B.bias": bias}
        tensors.update({f"base_model.model.{name}.{key}": part for key, part in parts.items()})

    for name, layer in layers.items():
        if not isinstance(layer.base_layer, RMSNorm):
            input_bias = layers[norm_by_linear[name]].bias if norm_by_linear.get(name) in layers else None
            add_layer(name, pretrained.load_tensor(name), layer.bias, input_bias, layer.base_layer)
    if not isinstance(network, BiasNetwork):  # only LoRA's own layers have biases
        config["target_modules"] = list(layers)
    elif head and network.head_bias is not None:
        final_norm_bias = layers[norm_by_linear[head.untied_name]].bias * head.input_scale
        add_layer(
            head.untied_name, pretrained.load_tensor(pretrained.head_name), network.head_bias, final_norm_bias, None
        )
    elif head and isinstance(network.head, LinearHead):  # peft has no parameter for the final norm's bias
        raise UserError("a multi-label run on a T5 that trains biases can't be exported. Use full, or lora's defaults")
    return tensors, config
