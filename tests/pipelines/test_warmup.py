"""Compiling kernels ahead of their first use."""

import pytest

from lfm_spark.kernels import precompile
from lfm_spark.kernels.signatures import RANKING_SIGNATURES
from lfm_spark.pipelines import warmup
from tests.support.commands import run_on_table
from tests.support.news import generate_news
from tests.support.training import build_test_settings


def test_default_run_uses_every_precompiled_signature(lfm, tmp_path):
    run_on_table(lfm, tmp_path, generate_news(21))
    assert [kernel for kernel, signature in RANKING_SIGNATURES.items() if signature not in kernel.overloads] == []


@pytest.mark.parametrize(
    ("keywords", "is_expected"), [({}, True), ({"blend_split": "none"}, False), ({"feedback": "explicit"}, False)]
)
def test_spare_cores_compile_only_for_a_blend(embedded, monkeypatch, keywords, is_expected):
    core_counts = []
    monkeypatch.setattr(precompile, "start_compiler_processes", core_counts.append)
    monkeypatch.setattr(warmup, "_train_once", lambda *_: None)
    monkeypatch.setattr(warmup, "_start_background_task", lambda _, task: task())
    warmup.warm_up_training(embedded, build_test_settings(**keywords))
    assert core_counts == [embedded.get_resources().executor_cores - 1] * is_expected
