"""Inputs with recognizable user ids, and a search for an id in every file of an output directory."""

import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.support import data
from tests.support.commands import SHOP, replace_column

QUICK_MODEL = (*data.SMALL_MODEL, "train.epochs=2", "blend.rerank=false")


def format_user(index):
    return f"user-{index:03}"


TEXT_SHOP = replace_column(SHOP, "user_id", [format_user(index) for index in SHOP["user_id"].to_pylist()])
FIRST_USER = format_user(0)  # the minimum in the statistics of every file that holds it


def drop_users(table, users, column="user_id"):
    return table.filter(~pc.field(column).isin(users))


def erase_users(lfm, output, users, column="user_id", **options):
    users_file = data.write_parquet(output.parent / "erased.parquet", **{column: users})
    return lfm("erase", "--users", users_file, "--output", output, **options)


def find_files_with_id(directory, user):
    """Return the relative paths of the files that have the text `user` in their bytes or in their decoded rows."""

    def has_id(file):
        return user.encode() in file.read_bytes() or (
            file.suffix == ".parquet" and user in str(pq.ParquetFile(file).read().to_pydict())
        )

    return {str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file() and has_id(file)}


def read_data_files(directory):
    """Return each Parquet file of the published tables as a table, by relative path."""
    files = (file for file in directory.rglob("part-*") if not {"_erasures", "_work"} & set(file.parts))
    return {str(file.relative_to(directory)): pq.ParquetFile(file).read() for file in files}


def assert_only_user_was_removed(tables_before, directory, user):
    """Assert that each file has the same schema and rows as in `tables_before`, except for those of `user`."""
    tables = read_data_files(directory)
    assert tables.keys() == tables_before.keys()
    for name, table in tables_before.items():
        assert tables[name].schema == table.schema, name
        assert tables[name].to_pylist() == [row for row in table.to_pylist() if user not in row.values()], name
