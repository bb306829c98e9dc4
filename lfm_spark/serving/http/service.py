"""What a worker process does: answer validated requests from a `Recommender`, and reload it."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic_core import to_json

from lfm_spark.data.id_columns import IdColumn
from lfm_spark.serving.http.text_ids import format_id, parse_ids
from lfm_spark.serving.recommender import Recommendation, Recommender, recommend_batch

Parameters = dict[str, Any]  # the validated fields of one request


class LoadStatus(NamedTuple):
    loaded_at: datetime
    run_id: str


def _parse_history(column: IdColumn, history: Any) -> Any:
    """Convert the item ids in any form of `history`."""
    if isinstance(history, dict):
        return dict(zip(parse_ids(column, list(history), "history"), history.values(), strict=True))
    if not history or not isinstance(history[0], dict):
        return parse_ids(column, history, "history")
    rows = [dict(row) for row in history]
    cells = [(row, key) for row in rows for key in row if key.lower() == column.name.lower() and row[key] is not None]
    items = parse_ids(column, [row[key] for row, key in cells], "history")
    for (row, key), item in zip(cells, items, strict=True):
        row[key] = item
    return rows


def _format_values(values: Any) -> list[str]:
    """Return the texts of one value or of a list."""
    return [format_id(value) for value in (values if isinstance(values, list) else [values])]


def _parse_shelves(known_shelves: list[Any] | None, shelf: Any) -> list[Any]:
    """Match one or more shelves by their text. An unknown one is left for `Recommender` to reject."""
    shelves_by_text = {format_id(value): value for value in known_shelves or ()}
    return [shelves_by_text.get(text, text) for text in _format_values(shelf)]


def _parse_arguments(recommender: Recommender, parameters: Parameters) -> dict[str, Any]:
    """Convert the non-null `parameters` of a request to arguments of `Recommender.recommend_rows`."""
    ids = recommender.id_columns
    arguments = {name: value for name, value in parameters.items() if value is not None}
    for name, value in arguments.items():
        match name:
            case "user":
                arguments[name] = parse_ids(ids.user, [value], name)[0]
            case "candidates" | "exclude" | "basket":
                arguments[name] = parse_ids(ids.item, value, name)
            case "history":
                arguments[name] = _parse_history(ids.item, value)
            case "shelf":
                arguments[name] = _parse_shelves(recommender.shelves, value)
            case "match":
                arguments[name] = _format_values(value)
    return arguments


def _format_row(row: Recommendation) -> dict[str, Any]:
    shelf = None if row.shelf is None else format_id(row.shelf)
    return {"item": format_id(row.item), "score": row.score, "source": row.source, "shelf": shelf}


def _find_neighbors(recommender: Recommender, item: str, n: int | None) -> bytes:
    neighbors = recommender.similar(parse_ids(recommender.id_columns.item, [item], "item")[0], n)
    items = [{"item": format_id(neighbor), "score": score} for neighbor, score in neighbors]
    return to_json({"run_id": recommender.run_id, "items": items})


@dataclass
class ModelService:
    """One thread may call `reload_model` while another answers requests. Each answer is a JSON document."""

    recommender: Recommender  # replaced on reload, so that a request sees one model throughout
    loaded_at: datetime

    def reload_model(self) -> LoadStatus:
        """Load whatever has changed. If that raises, the previous model stays in use."""
        recommender = copy.copy(self.recommender)
        if recommender.refresh():
            self.recommender = recommender
            self.loaded_at = datetime.now(UTC)
        return self.get_status()

    def get_status(self) -> LoadStatus:
        return LoadStatus(self.loaded_at, self.recommender.run_id)

    def recommend_items(self, requests: list[Parameters]) -> list[bytes]:
        recommender = self.recommender
        all_rows = recommend_batch(recommender, [_parse_arguments(recommender, request) for request in requests])
        return [to_json({"run_id": recommender.run_id, "items": list(map(_format_row, rows))}) for rows in all_rows]

    def find_similar_items(self, requests: list[Parameters]) -> list[bytes]:
        return [_find_neighbors(self.recommender, **request) for request in requests]
