"""The columns of a Parquet file that can only be understood with the metadata that pandas wrote."""

import re
from collections.abc import Collection

import pyarrow as pa

from fleet.data.formats.files import File
from fleet.model.errors import DataError

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def range_index(schema: pa.Schema, rows: int) -> tuple[str, range]:
    """The name and values of an index of evenly spaced integers, for which pandas stores no column."""
    match schema.pandas_metadata:
        case {"index_columns": [{"name": str(name), "start": start, "stop": stop, "step": step}]}:
            labels = range(start, stop, step)  # It is out of date if another tool has filtered the rows.
            if len(labels) == rows and name not in schema.names and not UNNAMED_INDEX.fullmatch(name):
                return name, labels
    return "", range(0)


def period_columns(schema: pa.Schema, names: Collection[str]) -> tuple[tuple[str, str], ...]:
    """The name and frequency of each of these columns that holds Periods, which are stored as counts since 1970."""
    return tuple(
        (name, match[1])
        for column in (schema.pandas_metadata or {}).get("columns", ())
        if (match := re.fullmatch(r"period\[(.+)\]", str(column.get("numpy_type"))))
        and (name := column.get("field_name")) in names
        and name in schema.names
        and getattr(schema.field(name).type, "storage_type", schema.field(name).type) == pa.int64()
    )


def period_starts(file: File, ordinals: pa.Array, frequency: str) -> pa.Array:
    try:
        import pandas

        counts = getattr(ordinals, "storage", ordinals).cast(pa.int64()).fill_null(pandas.NaT.value).to_numpy()
        starts = pandas.arrays.PeriodArray(counts, dtype=pandas.PeriodDtype(frequency)).to_timestamp()
    except (ImportError, TypeError, ValueError) as error:
        raise DataError(
            f"{file.url} has a column of pandas Periods, which cannot be read ({error}); install pandas here and on "
            "every node, or write the column as timestamps"
        ) from None
    return pa.array(starts, pa.timestamp("ns" if frequency.endswith(("ns", "N")) else "us"))
