"""Validation during a fit: early stopping, warm starts, resuming, and the metrics that the gate checks."""

import numpy as np
import pytest

from lfm_spark.config.schema import GateSettings
from lfm_spark.errors import GateError, InputError
from lfm_spark.evaluation import validation, validation_split
from lfm_spark.monitoring.model_checks import find_validation_failure
from lfm_spark.pipelines.fit import fit_model
from lfm_spark.training.dsgd import DsgdRun
from tests.support import data
from tests.support.blends import build_history, build_small_settings, recommend_lists
from tests.support.training import collect_embeddings, serialize_embeddings


def generate_rows(day_count=10):
    """Return (user, item, day) rows in which each of 240 users buys one item of their category each day."""
    rows = [
        (row["user_id"], row["item_id"], (row["timestamp"] - data.START_TIMESTAMP) / data.SECONDS_PER_DAY)
        for row in data.generate_shop(items_per_user=12).to_pylist()
    ]
    return [row for row in rows if row[2] < day_count]


def fit_and_validate(engine, rows, *, warm_start=None, previous=None, has_timestamps=True, **overrides):
    history = build_history(engine, rows, has_timestamps=has_timestamps)
    return fit_model(
        history, build_small_settings(**overrides), warm_start=warm_start, previous=previous, validate=True
    )


def find_failure(model, previous, **limits):
    return find_validation_failure(model.metadata.validation, [previous.metadata.validation], GateSettings(**limits))


@pytest.fixture(scope="module")
def first_model(embedded):
    return fit_and_validate(embedded, generate_rows())


@pytest.mark.parametrize("is_warm_start", [False, True])
@pytest.mark.parametrize("day_count", [10, 11], ids=["no_new_rows", "new_rows"])
def test_gate_accepts_valid_input_and_rejects_corrupted_ids(embedded, first_model, is_warm_start, day_count):
    rows = generate_rows(day_count)
    options = {"warm_start" if is_warm_start else "previous": first_model}
    rng = np.random.default_rng(0)
    assert find_failure(fit_and_validate(embedded, rows, **options), first_model) is None

    shuffled_items = rng.permutation([item for _, item, _ in rows])
    shuffled_rows = [(user, item, day) for (user, _, day), item in zip(rows, shuffled_items, strict=True)]
    shuffled_model = fit_and_validate(embedded, shuffled_rows, **options)
    assert "shuffled" in find_failure(shuffled_model, first_model)
    assert find_failure(shuffled_model, first_model, min_vs_previous=0) is None

    new_ids = rng.permutation(80)
    remapped_model = fit_and_validate(embedded, [(user, new_ids[item], day) for user, item, day in rows], **options)
    assert "changed their meaning" in find_failure(remapped_model, first_model)


def test_gate_accepts_consecutive_small_noisy_inputs(embedded):
    model = None
    results = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        categories = [
            (user, user % 4 if rng.random() < 0.5 else rng.integers(4)) for user in range(60) for _ in range(10)
        ]
        rows = [(user, category + 4 * rng.integers(10), rng.random() * 30) for user, category in categories]
        model = fit_and_validate(embedded, rows, previous=model)
        assert find_validation_failure(model.metadata.validation, results[-7:], GateSettings()) is None
        results.append(model.metadata.validation)


def test_warm_start_is_validated_only_on_new_rows(embedded, first_model):
    rows = [(user, item, day) for user, item, day in generate_rows(11) if day < 10 or user < 110]
    result = fit_and_validate(embedded, rows, warm_start=first_model).metadata.validation
    assert result.metrics["test_users"] == result.previous["test_users"] == 110

    # Without new rows, the model starts warm but a cold start is validated.
    warm = fit_and_validate(embedded, generate_rows(), warm_start=first_model, validation__split="random").metadata
    cold = fit_and_validate(embedded, generate_rows(), previous=first_model, validation__split="random").metadata
    assert warm.warm_start_from == first_model.metadata.run_id
    assert warm.losses[0] < 0.8 * first_model.metadata.losses[0]
    assert warm.validation == cold.validation


@pytest.mark.parametrize("overrides", [{"validation__split": "random"}, {"gate__min_vs_popular": 0.9}], ids=str)
def test_requested_validation_runs_or_raises(embedded, overrides):
    with pytest.raises(GateError, match="or remove " + next(iter(overrides)).replace("__", ".")):
        fit_and_validate(embedded, generate_rows()[:100], **overrides)
    result = fit_and_validate(embedded, generate_rows(), has_timestamps=False, **overrides).metadata.validation
    assert result.metrics["ndcg"] > 2 * result.baseline["ndcg"]


@pytest.mark.parametrize("overrides", [{"validation__split": "time"}, {"blend__split": "last"}], ids=str)
def test_temporal_split_requires_timestamps(embedded, overrides):
    with pytest.raises(InputError, match=r"columns\.timestamp"):
        fit_model(build_history(embedded, generate_rows(), has_timestamps=False), build_small_settings(**overrides))


def test_date_timestamps_are_split_before_the_last_date(embedded):
    rows = [(user, item, int(day)) for user, item, day in generate_rows()]
    result = fit_and_validate(embedded, rows).metadata.validation
    assert (result.metrics["test_users"], result.baseline_name) == (240, "trending")


@pytest.mark.parametrize("samples_users", [False, True])
def test_early_stopping_refits_on_all_rows_with_a_shorter_schedule(embedded, monkeypatch, samples_users):
    if samples_users:
        monkeypatch.setattr(validation_split, "MAX_USERS", 100)
        monkeypatch.setattr(validation, "MAX_USERS", 100)
    rows = generate_rows()
    model = fit_and_validate(embedded, rows, validation__split="random", validation__every=2, train__epochs=200)
    result = model.metadata.validation
    assert result.curve[-1][0] == result.best_epoch + 6 < 200
    assert result.metrics["ndcg"] == max(value for _, value in result.curve)
    assert (result.metrics["test_users"] < 120) == samples_users
    assert result.best_epoch < len(model.metadata.losses) == model.metadata.recipe["epochs"] < 2 * result.best_epoch
    assert collect_embeddings(model.factors)[0].counts.sum() == len(rows)
    assert data.compute_category_precision(recommend_lists(model, n=5)) > 0.95


@pytest.mark.parametrize("overrides", [{}, {"validation__split": "random"}], ids=str)
@pytest.mark.parametrize("interrupted_phase", [1, 2], ids=["first", "second"])
def test_fit_interrupted_in_either_phase_resumes_to_the_same_model(
    embedded, tmp_path, monkeypatch, overrides, interrupted_phase
):
    history = build_history(embedded, generate_rows())
    settings = build_small_settings(train__epochs=8, train__checkpoint_seconds=0, **overrides)
    expected = fit_model(history, settings)
    original_advance = DsgdRun.advance
    first_epoch_by_run = {}

    def advance_and_interrupt_once(run, end_epoch):
        first_epoch = first_epoch_by_run.setdefault(run, run.epoch)
        if len(first_epoch_by_run) == interrupted_phase and end_epoch >= first_epoch + 2:
            original_advance(run, first_epoch + 2)
            raise KeyboardInterrupt
        original_advance(run, end_epoch)

    monkeypatch.setattr(DsgdRun, "advance", advance_and_interrupt_once)
    checkpoints = embedded.resolve_path(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        fit_model(history, settings, checkpoints=checkpoints)
    resumed = fit_model(history, settings, checkpoints=checkpoints)
    expected_embeddings = serialize_embeddings(*collect_embeddings(expected.factors))
    assert serialize_embeddings(*collect_embeddings(resumed.factors)) == expected_embeddings
    assert resumed.metadata.losses == expected.metadata.losses
    assert resumed.metadata.blend == expected.metadata.blend
    if not overrides:  # the interrupted phase resumed from a checkpoint
        first_epochs = list(first_epoch_by_run.values())
        assert first_epochs[2 * interrupted_phase - 1] > first_epochs[interrupted_phase - 1]
