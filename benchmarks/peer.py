"""The tuned peer: transformers' T5, with peft where it has the method, on batches of equal lengths.

Where the device has bf16 units, it has bf16 frozen weights and autocast. It decodes one position, and avoids cuDNN's
attention, which builds a plan for each shape. Where there is a choice the peer gets the cheaper one: no dropout in a
side method's backbone, and a fused optimizer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from transformers import T5ForConditionalGeneration

from benchmarks.harness import Harness
from dist_glue.data.batch_shapes import BatchShape
from dist_glue.data.packing import SequenceLayout
from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext
from dist_glue.methods.loading import load_method_class
from dist_glue.models.backbone import EMBEDDING_LAYER_INDEX
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.objectives.verbalizer import Verbalizer

TokenRows = list[list[int]]


class Peer:
    def __init__(self, harness: Harness, method_name: str) -> None:
        self.harness, self.device = harness, harness.device
        uses_bf16 = harness.compute_dtype == torch.bfloat16
        self.autocast = partial(torch.autocast, self.device.type, torch.bfloat16, uses_bf16)
        self.target_ids = torch.tensor([[5]], device=self.device)
        torch.backends.cuda.enable_cudnn_sdp(False)
        dtype = torch.bfloat16 if uses_bf16 and method_name != "full" else torch.float32
        model = T5ForConditionalGeneration.from_pretrained(harness.model, dtype=dtype).to(self.device)
        # Loaded weights are memory-mapped; copying them keeps the page faults out of the timings.
        for parameter in model.requires_grad_(method_name == "full").parameters():
            parameter.data = parameter.data.clone()
        pretrained = PretrainedWeights(harness.model)
        method = load_method_class(method_name)().resolve_options(pretrained.backbone)
        context = BuildContext(
            WeightLoader(pretrained, WEIGHT_FORMATS[16 if uses_bf16 else 32]),
            Verbalizer(((4,), (5,))),
            harness.compute_dtype,
            dropout_p=0.1,
        )
        self.feature_config = method.create_feature_config(context)
        self.side_network = method.build(context).to(self.device) if self.feature_config else None
        apply_method = MODEL_TRANSFORMS.get(method_name, lambda unchanged: unchanged)
        self.model = apply_method(model).to(self.device).train(self.side_network is None)
        parameters = (self.side_network or self.model).parameters()
        self.trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trainable, 1e-4, weight_decay=0, fused=True) if self.trainable else None

    def measure_step_seconds(self, batches: list[TokenRows]) -> float:
        return self._measure_batch_seconds(self.train_step, batches)

    def measure_forward_seconds(self, batches: list[TokenRows]) -> float:
        """The backbone alone, in its weights' dtype: a lower bound for any side method built on transformers."""
        return self._measure_batch_seconds(self.run_backbone, batches)

    def create_inputs(self, rows: TokenRows) -> tuple[Tensor, Tensor]:
        """`rows` have equal lengths."""
        input_ids = torch.tensor(rows, device=self.device)
        return input_ids, torch.ones_like(input_ids)

    def train_step(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        assert self.optimizer is not None
        with self.autocast():
            if self.side_network:
                loss = -self.side_network(self._compute_features(input_ids, attention_mask))[:, 0].mean()
            else:
                inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
                loss = self.model(**inputs, labels=self.target_ids.repeat(len(input_ids), 1), use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.trainable, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _measure_batch_seconds(self, function: Callable[[Tensor, Tensor], object], batches: list[TokenRows]) -> float:
        """Return the mean over `batches`. As for ours, one pass warms up, and the faster of two more counts."""
        calls = [partial(function, *self.create_inputs(rows)) for rows in batches]
        passes = [np.mean([self.harness.measure_seconds(call) for call in calls]) for _ in range(3)]
        return float(min(passes[1:]))

    @torch.no_grad()
    def run_backbone(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        start_ids = torch.zeros_like(input_ids[:, :1])
        with torch.autocast(self.device.type, enabled=False):
            return self.model(
                input_ids, attention_mask, decoder_input_ids=start_ids, output_hidden_states=True, use_cache=False
            )

    def _compute_features(self, input_ids: Tensor, attention_mask: Tensor) -> Features:
        config = self.feature_config
        assert config is not None
        output, hidden_states = self.run_backbone(input_ids, attention_mask), {}
        for stack in config.backbone.stacks:
            states = output[f"{stack.name}_hidden_states"]
            tapped = torch.stack([states[index + 1] for index in (EMBEDDING_LAYER_INDEX, *config.taps[stack.name])])
            hidden_states[stack.name] = tapped.flatten(1, 2) if stack.is_token_level else tapped
        lengths = torch.full(input_ids.shape[:1], input_ids.shape[1], device=self.device)
        layout = SequenceLayout(lengths, BatchShape(input_ids.numel(), (tuple(input_ids.shape),)))
        return Features(hidden_states, config.create_stack_layouts(layout), layout)


def _add_biases(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.bias = nn.Parameter(torch.zeros(layer.out_features))
    return model


def _add_adapters(model: nn.Module) -> nn.Module:
    hidden_size = model.config.d_model
    bottleneck_size = hidden_size // 16
    for name, layer in list(model.named_modules()):
        if name.endswith(("SelfAttention.o", ".wo")):
            layer.adapter = nn.Sequential(
                nn.Linear(hidden_size, bottleneck_size), nn.GELU(), nn.Linear(bottleneck_size, hidden_size)
            )
            layer.register_forward_hook(lambda layer, _, output: output + layer.adapter(output))
        elif name.endswith("layer_norm"):
            layer.requires_grad_(True)
    return model


_LORA = {"r": 32, "lora_alpha": 32, "lora_dropout": 0.1, "target_modules": ["q", "v"]}
_PROMPT = {"num_virtual_tokens": 100, "num_transformer_submodules": 1}
MODEL_TRANSFORMS = {
    "lora": lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **_LORA)),
    "prompt": lambda model: peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", **_PROMPT)),
    "bitfit": _add_biases,
    "adapter": _add_adapters,
}
