"""A pandas `DataFrame` or a `datasets.Dataset`, which is then read as an Arrow file is."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_glue.errors import UserError


@dataclass(frozen=True, eq=False)
class MemoryTable:
    name: str
    arrow_table: Any

    def __str__(self) -> str:
        return f"the {self.name}"


TableSource = Path | MemoryTable


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Without importing the module, which takes a second."""
    module = sys.modules.get(module_name)
    return isinstance(value, tuple(getattr(module, name) for name in class_names if hasattr(module, name)))


def wrap_memory_table(value: Any) -> MemoryTable | None:
    """Return None for any other type."""
    if _is_instance(value, "datasets", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        raise UserError(f"expected a Dataset, not a {type(value).__name__}. Pass one split, such as dataset['train']")
    if _is_instance(value, "datasets", "Dataset"):
        table = value.with_format("arrow")[:]  # applies `select`, `filter` and `shuffle`
        return MemoryTable("Dataset", table.replace_schema_metadata(value.features.arrow_schema.metadata))
    if _is_instance(value, "pandas", "DataFrame"):
        import pyarrow as pa

        columns = [_convert_series(series) for _, series in value.items()]
        return MemoryTable("DataFrame", pa.Table.from_arrays(columns, names=list(map(str, value.columns))))
    return None


def _convert_series(series: Any) -> Any:
    import pyarrow as pa

    from dist_glue.data.tables.table_file import format_cell

    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed types
        return pa.array(map(format_cell, series.astype(object).where(series.notna(), None)))
    except UnicodeError as error:
        raise UserError(f"the DataFrame's column {series.name!r} is not valid Unicode: {error.args[-1]}") from None
