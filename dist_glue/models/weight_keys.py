"""The keys of a network's tensors in weights files and checkpoints.

A module class lists the keys of its children and parameters in `weight_schema`. An attribute that no schema lists, as
in torch's own modules or a custom method, is stored under its name. The key of a `ModuleDict` may be a template, in
which each child's name replaces `{}`.
"""

from torch import nn


def get_weight_key(root: nn.Module, attribute_path: str) -> str:
    keys: list[str] = []
    module = root
    for attribute in attribute_path.split("."):
        if keys and "{}" in keys[-1]:
            keys[-1] = keys[-1].format(attribute)
        else:
            keys.append(find_declared_key(module, attribute) or attribute)
        module = getattr(module, attribute)
    return ".".join(keys)


def find_declared_key(module: nn.Module, attribute: str) -> str | None:
    for module_class in type(module).__mro__:
        schema = vars(module_class).get("weight_schema")
        if schema and attribute in schema.key_by_attribute:
            return schema.key_by_attribute[attribute]
    return None
