"""Matches a checkpoint's tensors to a model's modules. Every call into transformers' private loading code is here."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor

from dist_glue.models.backbone import TensorReaders


def _list_transforms(skeleton: Any, class_name: str) -> list[Any]:
    from transformers import conversion_mapping, core_model_loading  # T5 is spared their import time

    transforms = conversion_mapping.get_model_conversion_mapping(skeleton)
    return [transform for transform in transforms if isinstance(transform, getattr(core_model_loading, class_name))]


def map_checkpoint_keys(skeleton: Any, keys: Iterable[str]) -> dict[str, str]:
    """Return a checkpoint's keys by their names in `skeleton`, which may lack a prefix or have been renamed."""
    from transformers.core_model_loading import rename_source_key

    renamings, state = _list_transforms(skeleton, "WeightRenaming"), skeleton.state_dict()
    return {rename_source_key(key, renamings, [], skeleton.base_model_prefix, state)[0]: key for key in keys}


def create_converters(skeleton: Any, readers: TensorReaders) -> TensorReaders:
    """Return the tensors that transformers splits or merges, by key in `skeleton`. Each reads only its own sources."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _list_transforms(skeleton, "WeightRenaming"), _list_transforms(skeleton, "WeightConverter")
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = skeleton.state_dict()
    sources_by_target: dict[str, list[tuple[str, str]]] = defaultdict(list)  # each source's key and pattern
    for key in sorted(readers, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        if pattern is not None:
            sources_by_target[target].append((key, pattern))

    def convert_tensor(converter: Any, first_target: str, target: str) -> Tensor:
        converter = deepcopy(converter)
        for key, pattern in sources_by_target[first_target]:
            converter.add_tensor(first_target, key, pattern, readers[key])
        output = converter.convert(first_target, model=skeleton, config=skeleton.config)[target]
        return output[0] if isinstance(output, list) else output

    converted: dict[str, Callable[[], Tensor]] = {}
    for first_target, sources in sources_by_target.items():
        converter = converter_by_pattern[sources[0][1]]
        for pattern in converter.target_patterns:
            target = first_target.replace(converter.target_patterns[0], pattern)
            converted[target] = partial(convert_tensor, converter, first_target, target)
    return converted
