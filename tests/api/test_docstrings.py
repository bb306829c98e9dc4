"""The public docstrings, their examples, and the code in docs/python.md."""

import doctest
import inspect
import re

import pandas as pd
import pytest

import lfm_spark
from lfm_spark import LFM, LFMModel, RankingEvaluator, ranking_metrics, rating_metrics, split
from lfm_spark.als import ALS, ALSModel
from tests.support import data
from tests.support.paths import REPOSITORY_ROOT

CLASSES = (LFM, LFMModel, RankingEvaluator, ALS, ALSModel)
PYSPARK_MEMBER_PATTERN = re.compile(r"_.*|[gs]et[A-Z].*|read|write")
PUBLIC_MEMBERS = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for owner in CLASSES
    for name, member in vars(owner).items()
    if isinstance(member, property | classmethod) or inspect.isfunction(member)
    if not PYSPARK_MEMBER_PATTERN.fullmatch(name)
} | {member.__name__: member for member in (*CLASSES, split, ranking_metrics, rating_metrics)}


def requires_spark(name):
    return name.startswith(("ALS", "RankingEvaluator"))


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_public_member_documents_its_arguments(name):
    member = PUBLIC_MEMBERS[name]
    docstring = inspect.getdoc(member)
    assert ">>>" in docstring
    if isinstance(member, property) or member in (LFMModel, ALSModel):
        return
    signature = inspect.signature(member)
    described = {word for entry in re.findall(r"(?m)^(\w[\w, ]*) : ", docstring) for word in entry.split(", ")}
    assert signature.parameters.keys() - {"self"} == described
    assert ("Returns\n" in docstring) == (signature.return_annotation != "None")


def create_example_namespace(request, tmp_path, with_spark):
    orders = data.generate_shop().to_pandas()
    namespace = {name: getattr(lfm_spark, name) for name in lfm_spark.__all__ if name != "Recommender"}
    namespace |= {"orders": orders, "model": LFM(factors=8).fit(orders), "directory": tmp_path, "pd": pd, "ALS": ALS}
    if with_spark:
        namespace["spark"] = request.getfixturevalue("spark")
        namespace["als_model"] = request.getfixturevalue("als_model")
    return namespace


@pytest.fixture(scope="module")
def saved_als_path(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("als") / "model")
    estimator = ALS(rank=8, userCol="user_id", itemCol="item_id", ratingCol="", implicitPrefs=True)
    estimator.fit(data.generate_shop()).save(path)
    return path


@pytest.fixture
def als_model(spark, saved_als_path):
    return ALSModel.load(saved_als_path)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if requires_spark(n) else []) for n in PUBLIC_MEMBERS]
)
def test_docstring_example_produces_its_output(name, request, tmp_path):
    namespace = create_example_namespace(request, tmp_path, requires_spark(name))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC_MEMBERS[name]), namespace, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


@pytest.mark.slow
def test_code_in_python_page_runs(spark, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.write_parquet(tmp_path / "orders.parquet", data.generate_shop())
    page = (REPOSITORY_ROOT / "docs" / "python.md").read_text()
    namespace = {"df": shop, "new_orders": data.generate_shop(user_count=250).to_pandas()}
    for code in re.findall(r"(?s)```python\n(.*?)```", page):
        exec(code, namespace)
    assert namespace["best"].record.recipe["factors"] == 8
