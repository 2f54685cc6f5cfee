"""Estimate each method's parameter count, memory and cache size for these flags, without downloading the weights."""

from collections.abc import Sequence

from dist_glue.cli import Parser, handle_user_errors
from dist_glue.config.parsers import parse_count
from dist_glue.config.settings import Settings, add_training_flags
from dist_glue.distributed.variants import resolve_variants
from dist_glue.methods.registry import METHODS, METHODS_HELP
from dist_glue.utils.imports import pause_garbage_collection


@handle_user_errors
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("plan", __doc__, epilog=METHODS_HELP)
    parser.add_argument("--devices", type=parse_count, default=1, help="the number of devices (default: 1)")
    parser.add_argument("--device-type", choices=("gpu", "cpu"), help="default: gpu if this machine has one")
    add_training_flags(parser)
    arguments = vars(parser.parse_args(argv))
    device_count, device_type = arguments.pop("devices"), arguments.pop("device_type")
    settings = Settings.from_values(arguments, defaults={"method": tuple(METHODS)})
    resolve_variants(settings)  # rejects invalid settings before torch is imported
    if settings.device_gb is None:
        parser.error("--device-gb is required: each device's memory, in GiB")

    with pause_garbage_collection():
        import torch
        import torch._dynamo  # tracing imports it

        from dist_glue.planning.table import format_plan_table

    on_gpu = device_type == "gpu" if device_type else torch.cuda.is_available()
    print(format_plan_table(settings, device_count, on_gpu))


if __name__ == "__main__":
    main(None)
