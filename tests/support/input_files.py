"""Writers of input directories for the tests of local and remote sources."""

import gzip
import os
import shutil

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.support import data

ON_SPARK = pytest.param(["engine=spark"], marks=pytest.mark.slow, id="spark")
on_both_engines = pytest.mark.parametrize("sets", [pytest.param([], id="embedded"), ON_SPARK])


def write_invalid_input(case, directory):
    """Write the input for one of `INVALID_INPUTS`, and return its path and the expected error text."""
    directory.mkdir()
    valid_file = data.write_parquet(directory / "a.parquet", data.generate_shop())
    if case == "missing":
        return directory / "nothing", "nothing does not exist"
    if case == "empty":
        (directory / "day=1").mkdir()
        (directory / "day=1" / "_SUCCESS").touch()
        return directory / "day=1", "day=1 is empty"
    if case == "no rows":
        return data.write_parquet(directory / "b.parquet", data.generate_shop()[:0]), "b.parquet has no usable rows"
    if case == "json":
        (directory / "b.json").write_text('{"user_id": 1, "item_id": 2}\n')
        return directory, "b.json is truncated, or is not a Parquet file"
    if case == "truncated":
        shutil.copy(valid_file, directory / "b.parquet")
        os.truncate(directory / "b.parquet", 2000)
        return directory, "b.parquet is truncated"
    if case == "damaged":
        with open(valid_file, "r+b") as file:
            file.write(b"PAR1" + b"\xff" * 300)
        return directory, "a.parquet is truncated"
    if case == "renamed":
        data.write_parquet(directory / "b.parquet", user_id=[1], sku=[1])
        return directory, "b.parquet has no column 'item_id'"
    data.write_parquet(directory / "b.parquet", user_id=["x"], item_id=[1])
    return directory, "'user_id' is bigint in some files and string in others"


INVALID_INPUTS = ["missing", "empty", "no rows", "json", "truncated", "damaged", "renamed", "mixed types"]


# Each layout writer returns the (user, item) pairs that are expected from its directory.
def write_nested_directories(root):
    for index, name in enumerate(["a", "batch2/b", "2025/01/c", "day=1/late/d", "_temporary/0/e", ".staging/f"]):
        data.write_parquet(root / f"{name}.parquet", user_id=[index], item_id=[1])
    return {(index, 1) for index in range(4)}


def write_integer_id_partitions(root):
    for name in (7, -8):
        data.write_parquet(root / f"item_id={name}" / "a.parquet", user_id=[1])
    return {(1, 7), (1, -8)}


def write_text_id_partitions(root):
    for name in ("7", "07", "007", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"):
        data.write_parquet(root / f"item_id={name}" / "a.parquet", user_id=[1])
    return {(1, name) for name in ("7", "07", "007", "a/b")}


def write_added_rating_column(root):
    data.write_parquet(root / "a.parquet", user_id=[1], item_id=[1])
    data.write_parquet(root / "b.parquet", user_id=[2, 3], item_id=[1, 1], rating=[0, 5])
    return {(1, 1), (3, 1)}


def write_text_files(root):
    root.mkdir()
    (root / "a.csv").write_text('user_id,item_id,rating\n1,007,1\n2,"a,b",4.5\n9,7,0\n')
    (root / "b.tsv.gz").write_bytes(gzip.compress(b"item_id\tuser_id\n7\t3\n"))
    return {(1, "007"), (2, "a,b"), (3, "7")}


LAYOUT_WRITERS = [
    write_nested_directories,
    write_text_id_partitions,
    write_integer_id_partitions,
    write_added_rating_column,
    write_text_files,
]


def write_modified_delta_table(path):
    """Write a Delta table, overwrite it, and then delete user 2."""
    write_deltalake(path, pa.table({"user_id": [9], "item_id": [9], "shop": ["old"]}), partition_by=["shop"])
    rows = pa.table({"user_id": [1, 2, 3], "item_id": [1, 1, 2], "shop": ["a b", "a b", "50%"]})
    write_deltalake(path, rows, mode="overwrite")
    DeltaTable(path).delete("user_id = 2")
    return path
