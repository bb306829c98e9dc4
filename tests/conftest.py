"""Fixtures that all test packages share."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from typer.testing import CliRunner

from lfm_spark.engines.embedded import EmbeddedEngine
from tests.support import data

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants of imported modules, which would make its examples depend on the tests' order.
providers.is_local_module_file = lambda _: False


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from lfm_spark.engines.spark import session

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("warehouse"))
        config = session.get_local_settings() | {"spark.driver.memory": "2g", "spark.sql.shuffle.partitions": "2"}
        config["spark.master"] = config["spark.master"].replace("]", ",2]")  # one retry
        config["spark.local.dir"] = str(tmp_path_factory.mktemp("scratch"))
        patch.setattr(session, "get_local_settings", lambda: config)
        return session.start_session("tests")


@pytest.fixture(scope="session")
def embedded():
    return EmbeddedEngine()


@pytest.fixture(scope="session")
def spark_engine(spark):
    from lfm_spark.engines.spark.engine import SparkEngine

    return SparkEngine(spark)


@pytest.fixture(scope="session", params=["embedded", "spark_engine"], ids=["embedded", "spark"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def frame(spark, tmp_path_factory):
    """A function that creates a Spark DataFrame from an Arrow table or from columns, through a Parquet file."""

    def create_frame(table=None, **columns):
        return spark.read.parquet(data.write_parquet(tmp_path_factory.mktemp("frame") / "t.parquet", table, **columns))

    return create_frame


@pytest.fixture(scope="session")
def lfm(request):
    """A function that runs a command in this process, checks its exit status, and returns its output.

    A command that needs Spark gets the shared session.
    """
    from lfm_spark.cli import platforms
    from lfm_spark.cli.app import app
    from lfm_spark.engines import selection

    start_spark = selection.start_spark

    def start_shared_session(*arguments, **options):
        request.getfixturevalue("spark")
        return start_spark(*arguments, **options)

    def run_command(*arguments, status=0, sets=()):
        set_options = [part for setting in sets for part in ("--set", setting)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(selection, "start_spark", start_shared_session)
            patch.setattr(platforms, "detect_running_spark", lambda: None)
            result = CliRunner().invoke(app, [*map(str, arguments), *set_options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result.output

    return run_command


@pytest.fixture(scope="session")
def shop(frame):
    return frame(data.generate_shop())


@pytest.fixture(scope="session")
def shop_file(tmp_path_factory):
    return data.write_parquet(tmp_path_factory.mktemp("shop") / "shop.parquet", data.generate_shop())


@pytest.fixture(scope="session")
def published(lfm, shop_file, tmp_path_factory):
    """The output directory of a run on `shop_file`. A test that modifies it must use the copy, `out`."""
    directory = tmp_path_factory.mktemp("published")
    lfm("run", "--input", shop_file, "--output", directory, sets=data.SMALL_MODEL)
    return directory


@pytest.fixture
def out(published, tmp_path):
    return Path(shutil.copytree(published, tmp_path / "out"))
