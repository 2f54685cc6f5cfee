"""Show the feature cache's directory and size, or clear it. The training text can be recovered from its files."""

from collections.abc import Sequence

from dist_glue.cli import Parser, handle_user_errors
from dist_glue.config.settings import Settings
from dist_glue.features.cache_files import TEMPORARY_NAME, describe_cache, list_entries


@handle_user_errors
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("cache", __doc__)
    parser.add_argument("--cache-dir", help="same as train's --cache-dir")
    parser.add_argument("--clear", action="store_true", help="delete the cache's files, and no others")
    arguments = parser.parse_args(argv)
    directory = Settings.from_values({"cache_dir": arguments.cache_dir}).cache_directory
    if arguments.clear:
        # A running job keeps its open files, and recomputes the others.
        for entry in (*list_entries(directory), *list_entries(directory, TEMPORARY_NAME)):
            entry.path.unlink(missing_ok=True)
    print(describe_cache(directory))


if __name__ == "__main__":
    main(None)
