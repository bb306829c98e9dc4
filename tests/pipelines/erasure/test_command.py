"""`lfm erase` removes a user from every file of an output directory, and changes nothing else."""

import itertools
import json
import shutil
import stat
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from lfm_spark import Recommender
from lfm_spark.storage.markers import SIGNATURE, read_metadata_markers
from lfm_spark.storage.output import recover_enclosing_output
from lfm_spark.storage.paths import LocalPath, parse_local_path
from tests.support import data
from tests.support.commands import SHOP, WITHOUT_BLEND, read_model_json, replace_column
from tests.support.erasure import (
    FIRST_USER,
    QUICK_MODEL,
    TEXT_SHOP,
    assert_only_user_was_removed,
    drop_users,
    erase_users,
    find_files_with_id,
    format_user,
    read_data_files,
)
from tests.support.paths import FIXTURE_DIRECTORY
from tests.support.publishing import ProcessKilled, inject_failure

RENAMED_SHOP = TEXT_SHOP.rename_columns(["customer", "item_id", "timestamp"])


@pytest.fixture(scope="module")
def full_output(lfm, tmp_path_factory):
    """An output with every table, two dates, a refresh and a renamed user column."""
    directory = tmp_path_factory.mktemp("full")
    input_file = data.write_parquet(directory / "in.parquet", RENAMED_SHOP)
    output = ("--output", directory / "out")
    model = ("--model", directory / "out" / "model", *output)
    sets = [*QUICK_MODEL, "columns.user=customer", "train.blocks=2", "output.report=true", "output.report_users=true"]
    for run_date in ("2024-01-08", "2024-01-09"):
        lfm("run", "--input", input_file, *output, "--run-date", run_date, sets=[*sets, "output.layout=nested"])
    for command in ("explain", "predict"):
        lfm(command, *model, "--input", input_file, "--run-date", "2024-01-09")
    lfm("audience", *model, "--items", data.write_parquet(directory / "items.parquet", item_id=[0, 1, 2]))
    lfm("export", *model)
    lfm("similar", *model)
    later_file = data.write_parquet(directory / "later.parquet", drop_users(RENAMED_SHOP, ["user-239"], "customer"))
    lfm("recommend", *model, "--input", later_file, sets=["recommend.only_changed=true", "output.layout=rows"])
    return directory / "out"


@pytest.fixture
def output(full_output, tmp_path):
    return Path(shutil.copytree(full_output, tmp_path / "out"))


def get_modes(directory):
    return {path: stat.S_IMODE(path.stat().st_mode) for path in directory.rglob("*")}


def test_user_is_removed_from_every_table_and_other_rows_are_unchanged(lfm, output):
    affected_files = find_files_with_id(output, FIRST_USER)
    assert {name.split("/")[0] for name in affected_files} - {"reports"} == {
        *("recommendations", "changed_recommendations", "explanations", "predictions"),
        *("audiences", "user_vectors", "model", "_refresh"),
    }
    tables_before = read_data_files(output)
    inodes = {name: (output / name).stat().st_ino for name in tables_before}
    markers = {*output.rglob("_RUN_*"), *output.rglob("_NOTE_*"), output / "_LATEST"}
    assert "erased 1 users" in erase_users(lfm, output, [FIRST_USER], "customer")
    assert not find_files_with_id(output, FIRST_USER)
    assert_only_user_was_removed(tables_before, output, FIRST_USER)
    rewritten_files = {name for name, inode in inodes.items() if (output / name).stat().st_ino != inode}
    assert rewritten_files == {name for name in affected_files if "part-" in name}
    assert all(marker.exists() for marker in markers)
    assert read_metadata_markers(parse_local_path(output / "recommendations" / "run_date=2024-01-09"))["users"] == 239
    assert "match no stored user" not in erase_users(lfm, output, [FIRST_USER], "customer")


@pytest.mark.slow
def test_spark_gives_the_same_rows_through_hadoop(lfm, spark, output, tmp_path):
    for pattern in ("*/run_date=2024-01-08", "explanations", "predictions", "audiences", "changed_*", "*_vectors"):
        for directory in output.glob(pattern):
            shutil.rmtree(directory)
    shutil.rmtree(output / "_refresh")
    mount = uuid.uuid4().hex
    spark.conf.set(f"fs.viewfs.mounttable.{mount}.link./lake", tmp_path.as_uri())
    root = f"viewfs://{mount}/lake/out"
    input_file = data.write_parquet(tmp_path / "in.parquet", RENAMED_SHOP)
    sets = ["columns.user=customer", f"output.table=default.samples_{mount}"]
    lfm("negatives", "--input", input_file, "--output", root, sets=sets)
    samples = spark.table(f"default.samples_{mount}").collect()
    expected_samples = sorted(row for row in samples if row.customer != FIRST_USER)
    tables_before = read_data_files(output)
    users_file = data.write_parquet(tmp_path / "users.parquet", customer=[FIRST_USER])
    lfm("erase", "--users", users_file, "--output", root, sets=sets)
    assert sorted(spark.table(f"default.samples_{mount}").collect()) == expected_samples
    for file in (output / "samples").glob("part-*"):
        assert "exponent" in spark.read.parquet(str(file)).schema["label"].metadata
    assert not find_files_with_id(output, FIRST_USER)
    tables = read_data_files(output)
    for name, table in tables_before.items():  # Spark's writer may choose another unit for timestamps
        expected = [row for row in table.to_pylist() if FIRST_USER not in row.values()]
        assert tables[name].cast(table.schema).to_pylist() == expected, name
    options = ("--model", f"{root}/model", "--input", input_file, "--output", tmp_path / "lists")
    assert "10 with an erased user" in lfm("recommend", *options, sets=["engine=spark"])


def test_permissions_are_kept_and_the_hashes_are_as_private_as_the_model(lfm, output):
    for path in [output / "model", *(output / "model").rglob("*")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
    for path in (output / "audiences").glob("part-*"):
        path.chmod(0o666)
    modes = get_modes(output)
    erase_users(lfm, output, [FIRST_USER], "customer")
    assert {path: mode for path, mode in get_modes(output).items() if path in modes}.items() <= modes.items()
    assert set(get_modes(output / "_erasures").values()) == {0o600}


def test_documents_checkpoints_and_dead_runs_lose_the_user(lfm, output):
    report = output / "reports" / "run_date=2024-01-09" / "report.html"
    erased_user, *other_users = [user for user in map(format_user, range(240)) if user in report.read_text()]
    (output / "refused").mkdir()
    for name, user in (("a", erased_user), ("b", f"{erased_user}0")):
        (output / "refused" / f"{name}.json").write_text(json.dumps({"about": SIGNATURE, "user_ids": [user]}))
    for name in ("20240101T000000-0123abcd/new/model", "checkpoints/lfm-spark/fit/epoch-00001"):
        shutil.copytree(output / "model" / "run_date=2024-01-09", output / "_work" / name)
    shutil.copytree(output / "user_vectors", output / "old_vectors")
    shutil.copytree(output / "audiences", output / "mailing" / "audiences")
    erase_users(lfm, output, [erased_user], "customer")
    assert find_files_with_id(output, erased_user) == {"refused/b.json"}
    assert len(other_users) == 3
    assert all(user in report.read_text() for user in other_users)


def test_unmanaged_files_are_named_and_unchanged(lfm, output):
    notes = output / "audiences" / "notes.txt"
    notes.write_text(FIRST_USER)
    files_before = data.snapshot_files(output)
    assert "notes.txt" in erase_users(lfm, output, [FIRST_USER], "customer", status=2)
    assert data.snapshot_files(output) == files_before
    notes.rename(output / "notes.txt")
    data.write_parquet(output / "samples" / "part-0.parquet", customer=[FIRST_USER])
    assert "2 paths are not lfm-spark's" in erase_users(lfm, output, [FIRST_USER], "customer")
    assert find_files_with_id(output, FIRST_USER) == {"notes.txt", "samples/part-0.parquet"}


def test_directory_that_is_no_output_is_rejected(lfm, output):
    assert "not an output directory" in erase_users(lfm, output / "missing", [FIRST_USER], status=2)
    assert not (output / "missing").exists()


@pytest.mark.parametrize(
    ("users", "message"),
    [
        (["user-001", "USER-000"], "letter case or padding"),
        (["user-000 "], "letter case or padding"),
        ([7], "Cast the column to string"),
        (pa.array([None], pa.string()), "has no id"),
    ],
)
def test_ids_that_cannot_match_are_rejected(lfm, output, users, message):
    files_before = data.snapshot_files(output)
    assert message in erase_users(lfm, output, users, "customer", status=2)
    assert data.snapshot_files(output) == files_before


def test_unknown_id_is_reported_and_recorded(lfm, output):
    files_before = data.snapshot_files(output)
    assert "1 of the 1 ids of --users match no stored user" in erase_users(lfm, output, ["nobody"], "customer")
    assert files_before.items() < data.snapshot_files(output).items()


@pytest.mark.parametrize(
    ("convert_id", "requested", "rejected"),
    [
        (int, pa.array([7], pa.int16()), "007"),
        (float, "7", "07"),
        ("{:03}".format, "007", "7"),
        (str, "7", "07"),
        (lambda index: Decimal(index) / 4, pa.array([Decimal("1.75")]), "1.75"),
        (lambda index: bytes([255, index]), pa.array([b"\xff\x07"]), "ff07"),
        (lambda index: uuid.UUID(int=index), str(uuid.UUID(int=7)), str(uuid.UUID(int=10)).upper()),
    ],
    ids=["integer", "float", "zero_padded", "digits", "decimal", "binary", "uuid"],
)
def test_id_types(lfm, tmp_path, convert_id, requested, rejected):
    """A text is given as a CSV file."""
    table = replace_column(SHOP, "user_id", list(map(convert_id, SHOP["user_id"].to_pylist())))
    command = ("run", "--input", data.write_parquet(tmp_path / "in.parquet", table), "--output", tmp_path / "out")
    lfm(*command, sets=WITHOUT_BLEND)
    users = list(data.group_items_by_user(tmp_path / "out" / "recommendations"))
    for ids, status in ((rejected, 2), (requested, 0)):
        users_file = tmp_path / "users.csv"
        users_file.write_text(f"user_id\n{ids}\n")
        if not isinstance(ids, str):
            users_file = data.write_parquet(tmp_path / "users.parquet", user_id=ids)
        lfm("erase", "--users", users_file, "--output", tmp_path / "out", status=status)
    (erased_user,) = set(users) - set(data.group_items_by_user(tmp_path / "out" / "recommendations"))
    assert str(erased_user) in (str(convert_id(7)), "7.0")
    assert "10 with an erased user" in lfm(*command, sets=WITHOUT_BLEND)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_older_model_gives_the_other_users_their_lists(lfm, tmp_path, name):
    output = Path(shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / "out"))
    metadata = read_model_json(output / "model")
    column = metadata["user"]["name"]
    command = ("recommend", "--model", output / "model", "--input", output / "history.parquet", "--output")
    lfm(*command, tmp_path / "before")
    rows = data.read_rows(tmp_path / "before" / "recommendations")
    users = sorted({row[column] for row in rows})[::2]
    erase_users(lfm, output, users, column)
    assert "rebuilt" not in lfm(*command, tmp_path / "after")
    expected = [pytest.approx(row, abs=1e-5) for row in rows if row[column] not in users]
    assert data.read_rows(tmp_path / "after" / "recommendations") == expected
    assert read_model_json(output / "model")["run_id"] == metadata["run_id"]
    assert not set(users) & {row["id"] for row in data.read_rows(output / "model" / "users")}


def test_model_opens_after_all_its_users_are_erased(lfm, output):
    erase_users(lfm, output, list(map(format_user, range(240))), "customer")
    assert not data.read_rows(output / "recommendations")
    assert len(Recommender.load(output / "model").recommend(history=[1, 5])) == 10


def test_recommender_notices_the_erasure(lfm, output):
    recommender = Recommender.load(output / "model")
    other_list = recommender.recommend(user=format_user(1))
    assert recommender.recommend(user=FIRST_USER) != recommender.recommend(user="nobody")
    erase_users(lfm, output, [FIRST_USER], "customer")
    assert recommender.refresh()
    assert not recommender.refresh()
    assert recommender.recommend(user=FIRST_USER) == recommender.recommend(user="nobody")
    assert recommender.recommend(user=format_user(1)) == other_list


@pytest.mark.slow
def test_failure_at_any_step_loses_nothing_and_a_rerun_finishes(lfm, published, tmp_path, monkeypatch):
    tables_before = read_data_files(published)
    outcomes = set()
    for step in itertools.count(0, 2):
        output = Path(shutil.copytree(published, tmp_path / str(step)))
        with monkeypatch.context() as patch:
            inject_failure(patch, LocalPath, step, ProcessKilled, is_permanent=True)
            try:
                erase_users(lfm, output, [200])
                break
            except ProcessKilled:
                pass
        for lease in output.glob("_work/leases/*"):  # the process that it names is still alive
            lease.unlink()
        recover_enclosing_output(parse_local_path(output / "model"))
        is_erased = (output / "_erasures").exists()
        outcomes.add(is_erased)
        assert is_erased or read_data_files(output) == tables_before
        erase_users(lfm, output, [200])
        assert_only_user_was_removed(tables_before, output, 200)
        assert read_model_json(output / "model")["users"] == 239
    assert outcomes == {False, True}
