"""The state that the checks of one run share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from lfm_spark.config.schema import GateSettings
from lfm_spark.errors import GateError
from lfm_spark.models.metadata import GateState, ModelMetadata

OVERRIDE_HINT = "if the drop is real, run once with --set gate.max_drop=1."
_REFERENCE_DECAY = 0.98  # a count is compared with its recent maximum, which decays by this factor with each run
_VALIDATION_HISTORY_LENGTH = 7


class CheckFailedError(GateError):
    """A check of the gate failed. `figures` has what the checks measured up to that point."""

    def __init__(self, reason: str, figures: Mapping[str, Any]) -> None:
        super().__init__(reason)
        self.figures = figures


@dataclass(frozen=True)
class Gate:
    """The thresholds and measurements of one run. A check that cannot run rejects the run."""

    limits: GateSettings
    previous: ModelMetadata | None = None  # of the model that the run replaces or follows
    next_state: GateState = field(default_factory=GateState)  # stored with the run's model
    figures: dict[str, Any] = field(default_factory=dict)

    def reject_run(self, reason: str) -> NoReturn:
        raise CheckFailedError(reason, self.figures)

    def check_counts(self, counts: Mapping[str, int], references: Mapping[str, int]) -> dict[str, int]:
        """Reject a count that is more than `gate.max_drop` below its reference. Return the next run's references."""
        self.figures.update({name: {"now": count, "previous": references.get(name)} for name, count in counts.items()})
        for name, count in counts.items():
            if count < references.get(name, 0) * (1 - self.limits.max_drop):
                self.reject_run(
                    f"The {name} fell from a recent {references[name]:,} to {count:,}, by more than "
                    f"{self.limits.max_drop:.0%}. Check that the input and the rule tables are complete; "
                    f"{OVERRIDE_HINT}"
                )
        decay = 0 if self.limits.max_drop == 1 else _REFERENCE_DECAY
        return {name: max(count, int(references.get(name, 0) * decay)) for name, count in counts.items()}


def create_gate(limits: GateSettings, previous: ModelMetadata | None) -> Gate:
    """Return the gate of a run that follows the model `previous`, whose validation results it carries forward."""
    validations = [*previous.gate.validations, *filter(None, [previous.validation])] if previous else []
    return Gate(limits, previous, GateState(validations=validations[-_VALIDATION_HISTORY_LENGTH:]))
