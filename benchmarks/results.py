"""Store measurements, and publish them as the tables of docs/benchmarks.md."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.generate import SCRATCH_DIRECTORY
from benchmarks.processes import REPOSITORY_ROOT, Result

PAGE_PATH = REPOSITORY_ROOT / "docs" / "benchmarks.md"


@dataclass(frozen=True)
class ResultStore:
    """A benchmark's runs by key, stored in the scratch directory so that it can resume after an interruption."""

    benchmark: str

    @property
    def directory(self) -> Path:
        return SCRATCH_DIRECTORY / "results" / self.benchmark

    def read_runs(self, key: str) -> list[Result]:
        path = self.directory / f"{key}.json"
        return json.loads(path.read_text()) if path.exists() else []

    def add_run(self, key: str, result: Result) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / f"{key}.json").write_text(json.dumps([*self.read_runs(key), result]))
        print(key, {name: round(value, 4) for name, value in result.items() if isinstance(value, float)}, flush=True)

    def read_or_measure(self, key: str, measure: Callable[[], Result]) -> Result:
        """Return the first stored run of `key`. If there is none, call `measure` and store its result."""
        if not self.read_runs(key):
            self.add_run(key, measure())
        return self.read_runs(key)[0]

    def compute_median(self, key: str, field: str) -> float:
        return statistics.median(run[field] for run in self.read_runs(key))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], label_columns: int = 1) -> str:
    """Return a Markdown table whose first `label_columns` columns are left-aligned, and the others right-aligned."""
    alignments = ["---"] * label_columns + ["--:"] * (len(header) - label_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))


def publish_table(name: str, header: Sequence[str], rows: Sequence[Sequence[str]], label_columns: int = 1) -> None:
    """Print a table, and write it between `<!-- name -->` and `<!-- end -->` in docs/benchmarks.md."""
    table = format_table(header, rows, label_columns)
    print(f"\n{table}\n")
    before, marker, after = PAGE_PATH.read_text().partition(f"<!-- {name} -->\n")
    if not marker:
        raise ValueError(f"{PAGE_PATH} has no marker <!-- {name} -->")
    PAGE_PATH.write_text(f"{before}{marker}{table}\n{after[after.index('<!-- end -->') :]}")
