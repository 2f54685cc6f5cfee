"""Imports a method's class, and checks that it follows the protocol."""

import inspect
import sys
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path

import xxhash

from dist_glue.config.recipes import LearningRates
from dist_glue.errors import UserError
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.pooled.tap_classifier import TapClassifier
from dist_glue.methods.registry import METHODS, validate_method_names
from dist_glue.models.weight_formats import WEIGHT_FORMATS


def load_method_class(name: str) -> type[Method]:
    """`name` must come from the user, never from a stored run: an import path runs that module's code."""
    validate_method_names([name])
    module_name, class_name = METHODS.get(name, name).split(":")
    if name not in METHODS and (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)  # as under `python -m`; last, so that it shadows no library
    try:
        module = import_module(module_name)
    except Exception as error:  # the module's own code can raise anything
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"--method {name}: can't import {module_name}: {reason}") from None
    if not hasattr(module, class_name):
        raise UserError(f"--method {name}: {module_name} has no attribute {class_name!r}")
    method_class = getattr(module, class_name)
    if violation := _find_protocol_violation(method_class):
        raise UserError(f"--method {name}: {class_name} {violation}")
    return method_class


def _find_protocol_violation(method_class: object) -> str | None:
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        return "is not a subclass of dist_glue.methods.base.Method"
    if inspect.get_annotations(method_class) and "__dataclass_fields__" not in vars(method_class):
        return "has annotated attributes, so it needs the decorator @dataclass(frozen=True)"
    if not isinstance(getattr(method_class, "learning_rates", MISSING), LearningRates | None):
        return "must set learning_rates to a LearningRates, or to None if nothing trains"
    if method_class.build is Method.build:
        return "must define build(self, context)"
    if len(inspect.signature(method_class.build).parameters) != 2:
        return "must define build with the parameters (self, context)"
    if not (method_class.backbone_bits and set(method_class.backbone_bits) <= WEIGHT_FORMATS.keys()):
        return f"must set backbone_bits to a tuple of values from {tuple(WEIGHT_FORMATS)}"
    for field in fields(method_class):
        if field.default is MISSING:
            return f"must give the option {field.name} a default value"
    return None


def build_network(method: Method, context: BuildContext) -> Network:
    name, network = type(method).__name__, method.build(context)
    if not isinstance(network, Network):
        raise UserError(f"{name}.build returned {type(network).__name__}, not a dist_glue.methods.base.Network")
    if type(network).forward is Network.forward:
        raise UserError(f"{type(network).__name__} must define forward(self, batch)")
    if method.learning_rates and not network.get_trainable_parameters():
        raise UserError(f"{name}.build returned a network without trainable parameters. Set learning_rates = None")
    if context.ensemble_objective and (feature_config := method.create_feature_config(context)):
        network.pooled_classifier = TapClassifier(context.ensemble_objective, feature_config)
    return network


def compute_source_hash(method: Method) -> str:
    """Hash the files that define a custom method's class and its custom base classes."""
    digest = xxhash.xxh3_64()
    for method_class in type(method).__mro__:
        path = getattr(sys.modules.get(method_class.__module__), "__file__", None)
        if path and not method_class.__module__.startswith("dist_glue."):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
