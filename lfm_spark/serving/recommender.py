"""A published model inside a Python service. Nothing here imports PySpark."""

from __future__ import annotations

import os
import reprlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lfm_spark.config.loading import build_settings
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.engines.base import InputTable
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.selection import describe_remote_path
from lfm_spark.errors import InputError, UnknownItemError
from lfm_spark.ranking.model_store import open_metadata, open_model
from lfm_spark.ranking.refresh_state import RefreshedModel, read_refresh_id, read_refresh_state
from lfm_spark.retrieval.lists import SOURCES, RankedLists
from lfm_spark.rules.inheritance import inherit_model_settings
from lfm_spark.rules.list_rules import open_list_rules
from lfm_spark.rules.publication import locate_publication
from lfm_spark.rules.refresh_rules import apply_refresh_rules, find_output_root
from lfm_spark.serving.arguments import MAX_N, parse_history, parse_item_set, parse_match_values, parse_n, parse_shelves
from lfm_spark.serving.batching import rank_tasks
from lfm_spark.serving.fingerprints import Fingerprint, compute_fingerprint
from lfm_spark.serving.in_memory_model import InMemoryModel, ListRequest, build_in_memory_model
from lfm_spark.storage.output import get_enclosing_output, read_erasure_id
from lfm_spark.storage.sources.options import get_table_read_options

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

PathArgument = str | os.PathLike[str]


class Recommendation(NamedTuple):
    """One row of a list."""

    item: Any
    score: float
    source: str
    shelf: Any  # the value of `recommend.per`, or None


class _Snapshot(NamedTuple):
    """A loaded model, with the fingerprint that each rule table had before it was read."""

    model: InMemoryModel
    fingerprints: dict[str, Fingerprint]  # by local path
    refresh_id: str | None
    erasure_id: str | None


def _require_local_path(path: str) -> None:
    if description := describe_remote_path([path]):
        raise InputError(
            f"{description.rstrip('/')} is not on this machine. Copy it here, and give that path to Recommender.load."
        )


def _load_snapshot(path: str, overrides: Settings) -> _Snapshot:
    """Read the model at `path` and its rule tables."""
    engine = EmbeddedEngine()
    _require_local_path(f"{path}/")
    model_path = engine.resolve_path(path)
    erasure_id = read_erasure_id(get_enclosing_output(model_path))
    model = open_model(engine, model_path, with_history=True)
    model = replace(model, metadata=apply_refresh_rules(model.metadata, model_path))
    settings = inherit_model_settings(overrides, model.metadata)
    root, _ = find_output_root(model_path)
    refreshed = read_refresh_state(model, root) if root else RefreshedModel(model)
    fingerprints = {}

    def read_table(table_path: str) -> InputTable:
        _require_local_path(table_path)
        local_path = str(engine.resolve_path(table_path))
        fingerprints[local_path] = compute_fingerprint(local_path)
        return engine.read_table([table_path], None, get_table_read_options(settings))

    publication = locate_publication(model_path, model.metadata.run_date)
    rules = open_list_rules(settings, read_table, publication=publication)
    rules = rules.attach_match_counts(model.metadata, overrides=overrides)
    in_memory_model = build_in_memory_model(refreshed, model.factors.items, settings, rules)
    return _Snapshot(in_memory_model, fingerprints, refreshed.refresh_id, erasure_id)


def _is_snapshot_current(snapshot: _Snapshot, path: str) -> bool:
    """Return whether the model at `path`, its latest refresh, its rules and their tables are those of `snapshot`."""
    model_path = EmbeddedEngine().resolve_path(path)
    published = apply_refresh_rules(open_metadata(model_path), model_path)
    loaded = snapshot.model.metadata
    if published.run_id != loaded.run_id or published.settings != loaded.settings:
        return False
    if read_erasure_id(get_enclosing_output(model_path)) != snapshot.erasure_id:
        return False
    root, _ = find_output_root(model_path)
    if root and read_refresh_id(root) != snapshot.refresh_id:
        return False
    return all(compute_fingerprint(table_path) == expected for table_path, expected in snapshot.fingerprints.items())


def _convert_lists(model: InMemoryModel, lists: RankedLists, group_indices: list[int] | None) -> list[Recommendation]:
    """Return the rows of one user's `lists`: those of `group_indices` in that order, or else all."""
    assert lists.values is not None and lists.sources is not None
    rows = np.arange(len(lists.item_indices))
    shelves = [None] * len(rows)
    if (group_values := model.pipeline.ranker.candidate_groups.values) is not None:
        assert lists.candidate_groups is not None
        if group_indices is not None:
            rows = np.concatenate([rows[lists.candidate_groups == group] for group in group_indices])
        shelves = group_values.take(lists.candidate_groups[rows]).to_pylist()
    items = model.item_ids.take(lists.item_indices[rows]).to_pylist()
    sources = [SOURCES[source] for source in lists.sources[rows].tolist()]
    return list(map(Recommendation, items, lists.values[rows].tolist(), sources, shelves))


def _parse_request(
    model: InMemoryModel,
    user: Any = None,
    history: Any = None,
    n: Any = None,
    shelf: Any = None,
    candidates: Any = None,
    exclude: Any = None,
    match: Any = None,
    basket: Any = None,
) -> tuple[ListRequest, list[int] | None]:
    """Validate the arguments of `Recommender.recommend`. Also return the group indices of `shelf`."""
    group_values = model.pipeline.ranker.candidate_groups.values
    group_indices = None if shelf is None else parse_shelves(group_values, shelf)
    request = ListRequest(
        user_key=model.encode_user_id(user),
        events=None if history is None else parse_history(model, history),
        n=None if n is None else parse_n(n),
        candidates=None if candidates is None else parse_item_set(model, candidates, "candidates"),
        excluded=None if exclude is None else parse_item_set(model, exclude, "exclude"),
        match_values=None if match is None else parse_match_values(model, match),
    )
    if request.n is None and request.candidates is not None:
        request = request._replace(n=min(len(request.candidates), MAX_N))
    if basket is not None:
        request = model.apply_basket(request, parse_item_set(model, basket, "basket"))
    return request, group_indices


def _answer_requests(
    model: InMemoryModel, requests: Sequence[tuple[ListRequest, list[int] | None]]
) -> list[list[Recommendation]]:
    all_lists = rank_tasks(model.pipeline.ranker, [model.prepare_ranking(request) for request, _ in requests])
    return [_convert_lists(model, lists, groups) for lists, (_, groups) in zip(all_lists, requests, strict=True)]


class Recommender:
    """Answers one request at a time from a published model, with no Spark or Java. It is thread-safe.

    Its rules and scores are those of the model's table. Create it with `Recommender.load`.

    Examples
    --------
    >>> recommender = Recommender.load("lake/lfm/model")
    >>> len(recommender.recommend(user=7, n=3))
    3
    """

    def __init__(self, path: str, overrides: Settings, snapshot: _Snapshot) -> None:
        self._path = path
        self._overrides = overrides
        self._snapshot = snapshot
        self._refresh_lock = threading.Lock()

    @classmethod
    def load(
        cls,
        path: PathArgument,
        *,
        users: PathArgument | None = None,
        allowed_items: PathArgument | None = None,
        blocked_items: PathArgument | None = None,
        exclusions: PathArgument | None = None,
        items: PathArgument | None = None,
        user_table: PathArgument | None = None,
        exclude_seen: bool | None = None,
        novelty: float | None = None,
        only_seen: bool | None = None,
        cooldown_days: int | None = None,
        where: str | None = None,
    ) -> Recommender:
        """Read a model and the tables of its rules into memory.

        Parameters
        ----------
        path
            A local model directory, or a directory of dated models, of which the newest is read.
        users, allowed_items, blocked_items, exclusions, items, user_table
            Local tables to use instead of those that the model was trained with. "" disables one.
        exclude_seen, novelty, only_seen, cooldown_days
            Override the model's `recommend` settings of these names.
        where
            Overrides the model's `input.where`, which filters a history that is given as rows. "" disables it.

        Returns
        -------
        Recommender

        Examples
        --------
        >>> recommender = Recommender.load("lake/lfm/model", exclude_seen=False)
        """
        tables = {
            "recommend.users": users,
            "recommend.allowed_items": allowed_items,
            "recommend.blocked_items": blocked_items,
            "recommend.exclusions": exclusions,
            "items.path": items,
            "users.path": user_table,
        }
        paths = {key: os.fspath(table) for key, table in tables.items() if table is not None}
        options = {
            "recommend.exclude_seen": exclude_seen,
            "recommend.novelty": novelty,
            "recommend.only_seen": only_seen,
            "recommend.cooldown_days": cooldown_days,
            "input.where": where,
        }
        overrides = build_settings(paths | options)
        model_path = os.fspath(path)
        return cls(model_path, overrides, _load_snapshot(model_path, overrides))

    @property
    def run_id(self) -> str:
        """The id of the run that trained the model in use."""
        return self._snapshot.model.metadata.run_id

    @property
    def id_columns(self) -> IdColumns:
        """The names and types of the user and item ids."""
        model = self._snapshot.model
        return IdColumns(model.factors.ids.user, model.pipeline.item)

    @property
    def shelves(self) -> list[Any] | None:
        """The values of `recommend.per` that have a list, or None without that setting."""
        values = self._snapshot.model.pipeline.ranker.candidate_groups.values
        return None if values is None else values.to_pylist()

    def refresh(self, force: bool = False) -> bool:
        """Load a new model, a refresh, an erasure or changed rules. Requests use the previous ones until then.

        Parameters
        ----------
        force
            Read the model and its rules' tables again even if none of their files has changed.

        Returns
        -------
        bool
            Whether anything was read. If reading fails, the error is raised and the old model stays in use.

        Examples
        --------
        >>> Recommender.load("lake/lfm/model").refresh()
        False
        """
        with self._refresh_lock:
            if not force and _is_snapshot_current(self._snapshot, self._path):
                return False
            snapshot = _load_snapshot(self._path, self._overrides)
            snapshot.model.build_indexes_like(self._snapshot.model)
            self._snapshot = snapshot
            return True

    def recommend(
        self,
        user: Any = None,
        history: Any = None,
        n: int | None = None,
        *,
        shelf: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        match: Any = None,
        basket: Any = None,
    ) -> list[tuple[Any, float]]:
        """Rank for a known user, for a user whose history has changed, for an anonymous visitor, or for a cart.

        Parameters
        ----------
        user
            A user id. One that the model does not know, with no history, gets the trending or popular items.
        history
            The history to score from, instead of the stored one: item ids, oldest first; a mapping from item to
            rating; or rows with the input's columns, as a list of dictionaries or a pandas, Polars or Arrow table.
            Items that the stored history of `user` has as seen stay excluded.
        n
            The length of the list, at most 1,000. The default is the model's `recommend.n`.
        shelf
            For a model with `recommend.per`, one value of that column or a list of them. The lists are concatenated,
            by default all of them.
        candidates
            Item ids to rank, such as a page of search results. `n` then defaults to their number. The rules still
            apply, and items that the model does not know are left out.
        exclude
            Item ids that may not be listed.
        match
            For a model with `recommend.match`, a value or a list of values to use instead of the user's.
        basket
            The item ids of a cart, which may be empty. The list then has what goes with them and what this customer
            buys, and never these items. Unless `exclude_seen` is set, it has earlier items if repeats are frequent.

        Returns
        -------
        list of (item, score)
            Best first.

        Examples
        --------
        >>> recommender = Recommender.load("lake/lfm/model")
        >>> [item % 4 for item, score in recommender.recommend(history=[1, 5, 9], n=2)]
        [1, 1]
        """
        rows = self.recommend_rows(
            user, history, n, shelf=shelf, candidates=candidates, exclude=exclude, match=match, basket=basket
        )
        return [row[:2] for row in rows]

    def recommend_rows(
        self,
        user: Any = None,
        history: Any = None,
        n: int | None = None,
        *,
        shelf: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        match: Any = None,
        basket: Any = None,
    ) -> list[Recommendation]:
        """Do what `recommend` does, and also give each row's source and shelf.

        Parameters
        ----------
        user, history, n, shelf, candidates, exclude, match, basket
            As for `recommend`.

        Returns
        -------
        list of (item, score, source, shelf)
            Named tuples.

        Examples
        --------
        >>> Recommender.load("lake/lfm/model").recommend_rows(user=7, n=1)[0].source
        'model'
        """
        model = self._snapshot.model  # read once, since another thread may refresh it
        request = _parse_request(model, user, history, n, shelf, candidates, exclude, match, basket)
        return _answer_requests(model, [request])[0]

    def similar(self, item: Any, n: int | None = None) -> list[tuple[Any, float]]:
        """Return an item's rows of `lfm similar`, by the model's `similar.by` and under its item filters.

        Parameters
        ----------
        item
            An item id. One that the model does not know raises `InputError`.
        n
            The length of the list, at most 1,000. The default is the model's `recommend.n`.

        Returns
        -------
        list of (item, score)
            Best first.

        Examples
        --------
        >>> [item % 4 for item, score in Recommender.load("lake/lfm/model").similar(1, n=2)]
        [1, 1]
        """
        model = self._snapshot.model
        n = model.pipeline.ranker.n if n is None else parse_n(n)
        if (item_index := int(model.find_item_indices([item], "item")[0])) < 0:
            raise UnknownItemError(
                f"The model does not know the item {reprlib.repr(item)}. "
                "To cover items without interactions, set items.path and items.attributes."
            )
        neighbors = model.similar_items.get_value().find_neighbors(item_index, n)
        return list(zip(model.item_ids.take(neighbors.indices).to_pylist(), neighbors.values.tolist(), strict=True))


def load_recommender(path: str, overrides: Settings) -> Recommender:
    """Do what `Recommender.load` does, with any settings as `overrides`."""
    return Recommender(path, overrides, _load_snapshot(path, overrides))


def recommend_batch(recommender: Recommender, requests: Sequence[Mapping[str, Any]]) -> list[list[Recommendation]]:
    """Do what `recommend_rows` does for each mapping of its arguments, in less time than separate calls take."""
    model = recommender._snapshot.model
    return _answer_requests(model, [_parse_request(model, **arguments) for arguments in requests])
