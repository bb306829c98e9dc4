"""Resuming from checkpoints, and warm starts."""

import numpy as np
import pytest

from lfm_spark.data.ids import find_indices
from lfm_spark.training import dsgd
from lfm_spark.training.stages import train_stage
from lfm_spark.training.trainer import ResumeState, Trainer
from tests.support import data
from tests.support.training import (
    SimulatedClusterEngine,
    build_dataset,
    build_test_settings,
    collect_embeddings,
    fit_factors,
    generate_sparse_table,
    serialize_factors,
)


def assert_interrupted_fit_resumes(engine, directory, monkeypatch, **keywords):
    settings = build_test_settings(epochs=4, checkpoint_seconds=0, **keywords)
    checkpoints = engine.resolve_path(str(directory))
    stage_epochs = []

    def interrupt_once(state, cell_cache, stage, losses):
        stage_epochs.append(stage.epochs.start)
        if stage.epochs.start == 2 and stage_epochs.count(2) == 1:
            raise KeyboardInterrupt
        return train_stage(state, cell_cache, stage, losses)

    dataset = build_dataset(engine, generate_sparse_table(keywords), 4)
    with Trainer(dataset) as trainer, trainer.fit(settings) as expected:
        monkeypatch.setattr(dsgd, "train_stage", interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(settings, checkpoints=checkpoints)
        with trainer.fit(settings, checkpoints=checkpoints) as resumed:
            assert serialize_factors(resumed) == serialize_factors(expected)
    assert stage_epochs == sorted(stage_epochs)
    assert resumed.losses == expected.losses
    assert [path.name for path in directory.glob("*/*")] == ["epoch-00003"]


@pytest.mark.parametrize("keywords", [{"blocks": 2}, {"replicas": 4}, {"replicas": 2, "feedback": "explicit"}], ids=str)
@pytest.mark.parametrize("on_cluster", [False, True])
def test_resumed_fit_gives_same_model(embedded, tmp_path, monkeypatch, keywords, on_cluster):
    engine = SimulatedClusterEngine(4, 1) if on_cluster else embedded
    assert_interrupted_fit_resumes(engine, tmp_path, monkeypatch, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"blocks": 2}, {"method": "join", "redraw_every": 3}], ids=str)
def test_resumed_fit_on_spark_gives_same_model(spark_engine, tmp_path, monkeypatch, keywords):
    assert_interrupted_fit_resumes(spark_engine, tmp_path, monkeypatch, **keywords)


def test_checkpoint_is_ignored_with_other_settings_data_or_warm_start(embedded, tmp_path):
    checkpoints = embedded.resolve_path(str(tmp_path))
    keywords = {"epochs": 3, "checkpoint_seconds": 0}
    settings = build_test_settings(**keywords)
    trainer = Trainer(build_dataset(embedded, data.generate_shop()))
    factors = trainer.fit(settings, checkpoints=checkpoints)
    assert trainer.start_run(settings, checkpoints=checkpoints).epoch == 2
    assert trainer.start_run(settings, warm_start=factors, checkpoints=checkpoints).epoch == 0
    for change in ({"seed": 1}, {"replicas": 2}, {"learning_rate": 1}):
        assert trainer.start_run(build_test_settings(**keywords, **change), checkpoints=checkpoints).epoch == 0
    other_trainer = Trainer(build_dataset(embedded, data.generate_shop()[1:]))
    assert other_trainer.start_run(settings, checkpoints=checkpoints).epoch == 0


def test_run_resumes_with_different_partition_count(embedded, tmp_path):
    checkpoints = embedded.resolve_path(str(tmp_path))
    settings = build_test_settings(epochs=3, checkpoint_seconds=0)
    trainer = Trainer(build_dataset(embedded, data.generate_shop(), partition_count=2))
    trainer.fit(settings, checkpoints=checkpoints)
    cluster_trainer = Trainer(build_dataset(SimulatedClusterEngine(3, 1), data.generate_shop(), partition_count=3))
    run = cluster_trainer.start_run(settings, checkpoints=checkpoints)
    assert (run.epoch, run.grid.groups) == (2, 3)
    assert serialize_factors(run.export_factors()) == serialize_factors(trainer.fit(settings, stop_at=2))


def test_checkpoint_is_kept_while_factors_may_be_recomputed_from_it(tmp_path):
    engine = SimulatedClusterEngine(2, 1)
    trainer = Trainer(build_dataset(engine, data.generate_shop()))
    settings = build_test_settings(epochs=5, checkpoint_seconds=0)
    run = trainer.start_run(settings, checkpoints=engine.resolve_path(str(tmp_path)))
    run.advance(2)
    run.export_factors()
    run.advance(5)
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["epoch-00001", "epoch-00004"]


def test_resume_state_continues_schedule(embedded):
    settings = build_test_settings(epochs=6, replicas=2)
    trainer = Trainer(build_dataset(embedded, data.generate_shop()))
    expected = trainer.fit(settings)
    partial_factors = trainer.fit(settings, stop_at=3)
    resumed = trainer.fit(settings, partial_factors, resume_state=ResumeState(epoch=3, epochs=6))
    assert serialize_factors(resumed) == serialize_factors(expected)
    assert resumed.losses == expected.losses


def test_warm_start_copies_known_ids_from_any_partitioning(embedded):
    factors = fit_factors(embedded, data.generate_shop(user_count=100, item_count=40), partition_count=5, epochs=2)
    trainer = Trainer(build_dataset(SimulatedClusterEngine(4, 1), data.generate_shop()))
    run = trainer.start_run(build_test_settings(replicas=2, blocks=2), warm_start=factors)
    for known, initialized in zip(collect_embeddings(factors), collect_embeddings(run.export_factors()), strict=True):
        assert len(initialized.ids) > len(known.ids)
        np.testing.assert_array_equal(initialized.matrix[find_indices(known.ids, initialized.ids)], known.matrix)
