"""Builds the data loader that a method's network reads from."""

from dist_glue.features.collation import Collator
from dist_glue.features.extractor import FeatureExtractor, compute_window_tokens
from dist_glue.features.loader import FeatureLoader, TokenLoader
from dist_glue.methods.base import BuildContext, Method
from dist_glue.models.device_profiles import DeviceProfile, get_device_profile
from dist_glue.runtime.executors import Executor


def build_dataloader(
    method: Method,
    context: BuildContext,
    max_tokens: int,
    executor: Executor,
    profile: DeviceProfile | None = None,
    window_tokens: int | None = None,
) -> TokenLoader:
    """`profile` defaults to that of the executor's device."""
    collator = Collator(profile or get_device_profile(executor.device), method.added_token_count)
    if (feature_config := method.create_feature_config(context)) is None:
        return TokenLoader(collator)
    extractor = FeatureExtractor(
        context.weight_loader,
        feature_config,
        context.output_prefix,
        context.compute_dtype,
        context.backbone_dropout_p,
        max_tokens,
        window_tokens or compute_window_tokens(max_tokens),
        executor,
        collator,
    )
    return FeatureLoader(extractor)
