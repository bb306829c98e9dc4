"""The conditions that the fields of `Settings` share."""

from lfm_spark.config.traits import Requires, UnusedWhen

EVALUATION_COMMANDS = ("evaluate", "compare", "tune")
# These use a stored model, and publish a table other than the lists.
DERIVED_TABLE_COMMANDS = ("explain", "predict", "similar", "audience", "export", "monitor")
NON_TRAINING_COMMANDS = ("negatives", "erase", "recommend", *DERIVED_TABLE_COMMANDS)
COMMANDS_WITHOUT_RULES = ("negatives", "erase", "predict", "monitor", *EVALUATION_COMMANDS)

IMPLICIT_ONLY = Requires(lambda settings: not settings.explicit, "to ratings: remove it, or set feedback=implicit")
DSGD_ONLY = Requires(lambda settings: settings.train.solver == "dsgd", "to train.solver=lbfgs: remove it")
PLAIN_STEPS_ONLY = Requires(
    lambda settings: settings.train.steps == "plain", "to adaptive steps: remove it, or set train.steps=plain"
)
JOIN_ONLY = Requires(
    lambda settings: settings.negatives.method == "join", "to fresh draws: remove it, or set negatives.method=join"
)
TIME_SPLIT_ONLY = Requires(
    lambda settings: settings.evaluate.split in (None, "time"), "to evaluate.split={settings.evaluate.split}: remove it"
)

UNUSED_WITH_TEST = UnusedWhen(lambda _, invocation: bool(invocation.test), "with --test, which is the split")
UNUSED_WITH_SAMPLES = UnusedWhen(lambda _, invocation: bool(invocation.samples), "to --samples, which are drawn")
UNUSED_WITH_SWEEP = UnusedWhen(lambda _, invocation: bool(invocation.sweep), "with --sweep")
UNUSED_WITHOUT_INPUT = UnusedWhen(
    lambda _, invocation: not (invocation.input or invocation.samples or invocation.command == "demo"),
    "without --input",
)
UNUSED_WITHOUT_LISTS = UnusedWhen(lambda _, invocation: not invocation.recommendations, "without --recommendations")
# `lfm recommend` without a run date refreshes the newest date.
UNUSED_WITHOUT_RUN_DATE = UnusedWhen(
    lambda _, invocation: bool(invocation.model) and not invocation.run_date and invocation.command != "recommend",
    "without --run-date",
)
UNUSED_WITHOUT_VALIDATION = UnusedWhen(
    lambda settings, invocation: (
        settings.validation.split == "none" and invocation.command in ("run", "train", "evaluate", "compare")
    ),
    "without validation.split",
)
UNUSED_WITHOUT_LAST_N_VALIDATION = UnusedWhen(
    lambda settings, _: settings.validation.split != "last", "without validation.split=last"
)
UNUSED_WITHOUT_FRACTION_SPLIT = UnusedWhen(
    lambda settings, invocation: (
        invocation.command in EVALUATION_COMMANDS
        and (settings.evaluate.split in ("kfold", "last") or bool(settings.evaluate.cuts))
    ),
    "to this split",
)


def mark_unused_without_split(split: str) -> UnusedWhen:
    """Return the trait of a parameter of one value of `evaluate.split`."""
    return UnusedWhen(
        lambda settings, invocation: invocation.command in EVALUATION_COMMANDS and settings.evaluate.split != split,
        f"without evaluate.split={split}",
    )
