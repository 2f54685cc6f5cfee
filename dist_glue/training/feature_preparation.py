"""Fills a side method's feature cache, and accounts for the memory that computing the features takes."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager

from dist_glue.data.sampler import TokenBatchSampler
from dist_glue.features.cache import FeatureCache
from dist_glue.features.cache_writer import CacheWriter
from dist_glue.features.loader import FeatureLoader, TokenLoader
from dist_glue.runtime.device_memory import compute_device_cache_budget
from dist_glue.training.context import TrainingContext

FEATURE_PHASES = ("load", "features")


class CorruptCacheError(Exception):
    """Raised on every rank once any has read a cached row that fails its checksum."""


@contextmanager
def prepare_features(
    context: TrainingContext, loader: TokenLoader, sampler: TokenBatchSampler, step_count: int
) -> Iterator[None]:
    """Run the `features` phase. Within the context `loader` reads the cache, and corrupt shards are deleted on exit."""
    experiment, settings = context.experiment, context.experiment.settings
    reads_training_rows = step_count > 0 or not experiment.recipe.step_count  # `probe` is fitted without steps
    if not (isinstance(loader, FeatureLoader) and experiment.uses_cache):
        if isinstance(loader, FeatureLoader):
            loader.extractor.load_model()
        context.meter.start_phase("features")
        yield
        return
    with closing(FeatureCache(settings.cache_directory, settings.cache_bytes)) as cache:
        if cache.creation_error:
            context.console.log_warning(
                f"no features are cached on disk: {cache.creation_error}. --cache-dir names a directory"
            )
        datasets = [context.train_dataset, context.eval_dataset] if reads_training_rows else [context.eval_dataset]
        if reads_training_rows and context.class_name_dataset:
            datasets.append(context.class_name_dataset)
        # Evaluation alone reads each row once, and less than an epoch doesn't need every row.
        is_epoch = step_count >= experiment.recipe.steps_per_epoch
        fills_cache = is_epoch or (reads_training_rows and experiment.has_pooled_classifier)
        fingerprint = experiment.pretrained.fingerprint
        writer = CacheWriter(cache, loader, sampler, fingerprint, datasets, context.distributed.reduce_any)
        _fill_and_measure(context, writer, reads_training_rows, fills_cache)
        if not context.distributed.reduce_any(not writer.update_index()):
            loader.extractor.unload_model()
            if not context.meter.cache_bytes:
                loader.extractor.buffer.reallocate(0)  # reading needs less scratch space than computing did
            gc.collect()
        try:
            yield
        except CorruptCacheError:
            writer.delete_corrupt_shards()
            context.distributed.barrier()
            raise


def _fill_and_measure(context: TrainingContext, writer: CacheWriter, is_training: bool, fills_cache: bool) -> None:
    """The peaks include computing the features, whichever run computed them."""
    distributed, zero, meter = context.distributed, context.zero, context.meter
    is_incomplete = distributed.reduce_any(not writer.update_index())
    disables_graphs = context.experiment.settings.cuda_graphs is False
    sharding = (distributed.rank, distributed.world_size, zero.stage, zero.offloaded)
    peaks_key = writer.compute_peaks_key(*sharding, context.memory.plan, distributed.device.type, disables_graphs)
    increments = writer.cache.read_peaks(peaks_key)
    must_measure = is_training and distributed.reduce_any(increments is None and writer.has_rows_on_disk)

    base_bytes, base_weight_bytes = meter.read_current_bytes(), meter.count_weight_bytes()
    if is_incomplete or must_measure:
        writer.extractor.load_model()
    meter.start_phase("features")
    if must_measure:
        writer.compute_first_window()
    if fills_cache:
        _fill_tiers(context, writer, is_incomplete)

    if increments:
        for phase in FEATURE_PHASES:
            meter.include_peak(phase, base_bytes + increments[phase], base_weight_bytes + increments["weights"])
    elif is_training and writer.has_rows_on_disk:
        measured = {phase: meter.get_peak(phase).peak_bytes - base_bytes for phase in FEATURE_PHASES}
        writer.cache.write_peaks(peaks_key, measured | {"weights": meter.count_weight_bytes() - base_weight_bytes})
    meter.record_peak()


def _fill_tiers(context: TrainingContext, writer: CacheWriter, is_incomplete: bool) -> None:
    settings, distributed, meter = context.experiment.settings, context.distributed, context.meter
    spare_bytes = context.memory.usable_bytes - context.memory.required_bytes
    device_budget = compute_device_cache_budget(distributed.device, settings.device_bytes, spare_bytes)
    # A GPU computes the features that it can hold faster than a disk stores them, so they are written only on request.
    needs_disk = settings.cache_gb is not None or distributed.reduce_any(writer.total_bytes > device_budget)
    if is_incomplete and needs_disk:
        _fill_disk_tier(context, writer)
    if distributed.reduce_any(device_budget > 0):
        writer.extractor.executor.reset()  # the buffer's address changes
        with meter.exclude_interval():
            meter.cache_bytes = writer.allocate_device_tier(device_budget)
        writer.fill_device_tier(context.raise_if_stop_requested)
        meter.max_cache_bytes = max(meter.max_cache_bytes, *distributed.all_gather(meter.cache_bytes))
        context.console.log_info(
            f"{context.experiment.description}: {meter.cache_bytes / 2**30:.2f} of {writer.total_bytes / 2**30:.2f} "
            "GiB of features are cached on the GPU, apart from the reported peak"
        )


def _fill_disk_tier(context: TrainingContext, writer: CacheWriter) -> None:
    distributed = context.distributed
    writer.evict_other_entries()
    distributed.barrier()
    pending = writer.list_missing_shards()
    with context.console.create_progress_bar(f"{context.experiment.description} features", "row") as progress_bar:
        progress_bar.start(int(distributed.all_gather_scalars(sum(len(shard.rows) for _, shard in pending)).sum()))

        def report_progress(row_count: int) -> None:
            progress_bar.advance(int(distributed.all_gather_scalars(row_count).sum()))
            context.raise_if_stop_requested()

        only_if_faster = context.experiment.settings.cache_gb is None
        writer.write_shards(pending, only_if_faster, report_progress)
    writer.update_index()
