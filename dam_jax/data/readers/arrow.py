"""Reads Parquet and Arrow files, with the label names that Hugging Face stores in their metadata."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dam_jax.data.disk import files
from dam_jax.data.rows import cells
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

_BATCH_SIZE = 1024
_FILE_MAGIC = b"ARROW1"  # the stream format lacks it


def rows(path: Path, context: Reading) -> Iterator[Cells]:
    import pyarrow

    is_parquet = files.suffix_of(path) == ".parquet"
    context.notes.format = "Parquet" if is_parquet else "Arrow"
    with files.opened(path) as file:
        try:
            schema, batches_of = _parquet(file, path) if is_parquet else _arrow(file)
            layout = cells.layout_of(schema.names, context, path)
            read = schema.names if layout.field_names else [schema.names[i] for i in layout.columns]
            classes = {name: each for name in read if (each := _class_names(schema, name))}
            for number, row in enumerate((row for batch in batches_of(read) for row in _as_rows(batch)), 1):
                is_empty = not context.keeps_fields and all(cell is None for cell in row.values())
                row |= {name: cells.named(row[name], each, context) for name, each in classes.items()}
                found = layout.cells(f"row {number}", [row.get(name) for name in schema.names])
                yield Cells(found.place, None) if is_empty else found
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path} as {context.notes.format}: {error}") from None


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    """Python's times have no nanoseconds and pyarrow refuses to drop them, so a column that has any is read as text."""
    for number, column in enumerate(batch.columns):
        nanoseconds = column.view("int64").to_pylist() if getattr(column.type, "unit", "") == "ns" else []
        if any(each % 1000 for each in nanoseconds if each):
            batch = batch.set_column(number, batch.schema.names[number], column.cast("string"))
    return batch.to_pylist()


def _parquet(file: Any, path: Path) -> tuple[Any, Any]:
    """Returns the schema, and a function that reads the batches of the given columns."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    files.require_size(sum(group.total_byte_size for group in groups), path)
    return table.schema_arrow, lambda names: table.iter_batches(_BATCH_SIZE, columns=names)


def _arrow(file: Any) -> tuple[Any, Any]:
    """Like `_parquet`, for Arrow's IPC file and stream formats, which pyarrow opens with different functions."""
    import pyarrow.ipc

    if file.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
        reader = pyarrow.ipc.open_file(file)
        schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
        schema = batches.schema  # type: ignore[attr-defined]
    return schema, lambda names: (batch.select(names) for batch in batches)


def _class_names(schema: Any, column: str) -> Sequence[str]:
    """Returns the names of a `ClassLabel` column, or of a list of `ClassLabel`s. Other columns have none."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (LookupError, TypeError, ValueError, AttributeError):
        return []
