"""Blocks from Parquet files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Block
from l2ejax.inputs.tables import listed

_BATCH_NUMBERS = 2**18
_SPELT = {"none": "nan", "true": "1", "false": "0"}
_NUMERIC = (
    pa.types.is_floating,
    pa.types.is_integer,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_null,
)


@dataclass(frozen=True)
class Parquet:
    """A factory of blocks. It holds one batch at a time, however large a file's row groups are."""

    path: Any
    y: tuple[str, ...]
    x: tuple[str, ...]
    sample_weight: str | None
    fixed: Mapping[str, str]

    @classmethod
    def of(cls, path: Any, y: Any, x: Any, weight: Any, fixed: Mapping[str, str] | None) -> Self:
        """From the arguments of `Chunks.from_parquet`."""
        path = os.fspath(path) if isinstance(path, str | os.PathLike) else [*map(os.fspath, path)]
        if weight is not None and not isinstance(weight, str):
            raise TypeError("`sample_weight` takes the name of one column.")
        fixed = dict(fixed or {})
        if not all(isinstance(column, str) for column in fixed.values()):
            raise TypeError(
                "`fixed` takes a column name for each parameter. Give numbers to `fit`."
            )
        return cls(path, _names(y, "y"), () if x is None else _names(x, "x"), weight, fixed)

    def __call__(self) -> Iterator[Block]:
        weight = [] if self.sample_weight is None else [self.sample_weight]
        names = list(dict.fromkeys([*self.y, *self.x, *weight, *self.fixed.values()]))
        # Each file is read with its own schema, since types and the order of columns may differ.
        dataset = pyarrow.dataset.dataset(self.path, pa.schema([]), format="parquet")
        if not dataset.files:
            raise InputError(f"`path` holds no Parquet file: {self.path!r}.")
        constants = {}
        for file in dataset.files:
            with _opened(file, dataset.filesystem) as reader:
                constants[file] = _checked_columns(reader.schema_arrow, names, file)
        size = max(_BATCH_NUMBERS // len(names), 1024)
        for file in dataset.files:
            with _opened(file, dataset.filesystem) as reader:
                row, stored = 0, [name for name in names if name not in constants[file]]
                for batch in reader.iter_batches(size, columns=stored):
                    columns = {name: _floats(batch[name]) for name in stored}
                    columns |= {name: np.full(len(batch), v) for name, v in constants[file].items()}
                    yield self._block(columns, f"from row {row} of {file}")
                    row += len(batch)

    def _block(self, columns: dict[str, np.ndarray], place: str) -> Block:
        return Block(
            {name: columns[name] for name in self.y},
            {name: columns[name] for name in self.x} or None,
            None if self.sample_weight is None else columns[self.sample_weight],
            {parameter: columns[name] for parameter, name in self.fixed.items()},
            place,
        )


def _names(value: Any, argument: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) or not np.iterable(value) else tuple(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`{argument}` takes a column name, or a list of them.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"`{argument}` names the column {repeated[0]!r} twice. Drop one.")
    return names


@contextmanager
def _opened(file: str, filesystem: Any) -> Iterator[Any]:
    try:
        with (
            filesystem.open_input_file(file) as source,
            pyarrow.parquet.ParquetFile(source, buffer_size=2**16, pre_buffer=False) as reader,
        ):
            yield reader
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise InputError(
            f"{file} is truncated, damaged or not a Parquet file. Restore it or leave it out. "
            f"pyarrow says: {error}"
        ) from error


def _checked_columns(schema: Any, names: Sequence[str], file: str) -> dict[str, float]:
    """Check a file's columns. Returns those that its folders give instead, as `year=2020` does."""
    hive = pyarrow.dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    folders = pyarrow.dataset.get_partition_keys(hive.parse(file))
    constants = {}
    for name in names:
        if name in folders and name not in schema.names:
            try:
                constants[name] = float(_SPELT.get(str(folders[name]).lower(), folders[name]))
            except ValueError:
                raise _not_numbers(name, file, f"text ({folders[name]!r})") from None
        elif schema.names.count(name) != 1:
            fault = "more than one column" if name in schema.names else "no column"
            have = listed([*schema.names, *folders])
            raise InputError(f"{file} has {fault} {name!r}. It has {have}.")
        elif not any(test(schema.field(name).type) for test in _NUMERIC):
            raise _not_numbers(name, file, schema.field(name).type)
    return constants


def _not_numbers(name: str, file: str, content: Any) -> TypeError:
    return TypeError(
        f"Column {name!r} of {file} holds {content}, not numbers. Store it as numbers, "
        "or convert each block in a factory of your own."
    )


def _floats(column: Any) -> np.ndarray:
    """A null becomes NaN."""
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
