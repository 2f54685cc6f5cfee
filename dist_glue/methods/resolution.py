"""Resolves a job's settings to its methods and their recipes."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain

from dist_glue.config.parsers import Parser
from dist_glue.config.recipes import Recipe, RunTraits, get_max_length, resolve_recipe
from dist_glue.config.settings import MIN_LENGTH, Settings
from dist_glue.errors import UserError, create_unknown_name_error
from dist_glue.methods.base import Method
from dist_glue.methods.loading import load_method_class
from dist_glue.methods.options import create_option_parsers, parse_options
from dist_glue.models.backbone import Backbone
from dist_glue.objectives.base import Objective

_get_option_parsers: Callable[[type], dict[str, Parser]] = cache(create_option_parsers)


def check_option_names(variants: list[Settings]) -> None:
    """An option of the whole job must belong to one of its methods."""
    names = list(dict.fromkeys(name for variant in variants for name in variant.method))
    _check_known_options((option for variant in variants for option in variant.shared_options), names)


def create_method(settings: Settings, backbone: Backbone) -> Method:
    """`settings` have one method."""
    (name,) = settings.method
    method_class = load_method_class(name)
    _check_known_options(settings.options.keys() - settings.shared_options, [name])
    defaults = dict(method_class.paper_options) if settings.recipe == "paper" else {}
    if name in settings.base_options:
        stored = method_class.deserialize_options(settings.base_options[name])
        _check_known_options(stored, [name])
        defaults |= stored
    options = parse_options(_get_option_parsers(method_class), settings.options)
    return method_class(**defaults | options).resolve_options(backbone)


def _check_known_options(options: Iterable[str], method_names: list[str]) -> None:
    parsers = (_get_option_parsers(load_method_class(name)) for name in method_names)
    known_options = dict.fromkeys(chain.from_iterable(parsers))
    for option in options:
        if option not in known_options:
            raise create_unknown_name_error(f"setting of {', '.join(method_names)}:", option, known_options)


def create_recipe(
    settings: Settings,
    method_name: str,
    method: Method,
    backbone: Backbone,
    objective: Objective,
    row_count: int,
    full_row_count: int,
    predicts_labels: bool = True,
) -> Recipe:
    backbone_bits = settings.backbone_bits or method.backbone_bits[0]
    if backbone_bits not in method.backbone_bits:
        raise UserError(
            f"--backbone-bits {backbone_bits}: {method_name} stores its backbone in {method.backbone_bits[0]} bits"
        )
    check_precision(settings.precision, method_name, method)
    traits = RunTraits(
        is_side_method=method.get_taps(backbone) is not None,
        prefers_small_batches=method.prefers_small_batches,
        backbone_bits=backbone_bits,
        predicts_labels=predicts_labels,
        has_language_head=backbone.language_head is not None,
        has_linear_head=method.has_linear_head(backbone, objective),
        has_classes=len(objective.create_class_labels()) > 0,
        max_length=_resolve_max_length(settings, method, backbone),
    )
    _check_head(settings, method_name, method, traits)
    return resolve_recipe(settings, method.learning_rates, traits, row_count, full_row_count)


def check_precision(precision: str, method_name: str, method: Method) -> None:
    if precision == "int8" and len(method.backbone_bits) == 1:
        raise UserError(
            f"--precision int8 quantizes the frozen weights, and {method_name} needs them in its own "
            f"{method.backbone_bits[0]}-bit format. Use auto, fp32 or bf16"
        )


def _check_head(settings: Settings, method_name: str, method: Method, traits: RunTraits) -> None:
    if traits.has_linear_head and method.uses_label_words and method.learning_rates is None:
        cause = "several labels in a row" if traits.has_language_head else f"--model {settings.model_name}"
        raise UserError(f"--method {method_name} can't predict without training, with {cause}. Use --method probe")
    if settings.labels and not traits.has_language_head:
        raise UserError(
            f"--labels chooses the words that a T5 answers with, and {settings.model_name} has a linear head"
        )
    if settings.class_weights and not traits.has_classes:
        raise UserError("--class-weights needs classes, and this task's labels are numbers")


def _resolve_max_length(settings: Settings, method: Method, backbone: Backbone) -> int:
    limit = (backbone.position_count or math.inf) - method.added_token_count
    if limit < (settings.max_length or MIN_LENGTH):
        prompt_note = f", {method.added_token_count} of which the method adds" * bool(method.added_token_count)
        raise UserError(
            f"--max-length {settings.max_length or MIN_LENGTH} is too long: {settings.model_name} takes "
            f"{backbone.position_count} tokens{prompt_note}"
        )
    return settings.max_length or int(min(get_max_length(settings), backbone.default_max_length or limit, limit))
