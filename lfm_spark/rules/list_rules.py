"""The rules and options of one request for lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from lfm_spark.config.loading import get_explicit_settings
from lfm_spark.data.erased_users import ErasureFilter
from lfm_spark.engines.base import InputTable
from lfm_spark.errors import InputError
from lfm_spark.rules.base import Rule, ScoreAdjustment, TableOpener
from lfm_spark.rules.match_counts import MatchCounts
from lfm_spark.rules.publication import Publication
from lfm_spark.rules.registry import RULES

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.models.metadata import ModelMetadata

RuleT = TypeVar("RuleT", bound=Rule)


@dataclass(frozen=True)
class ListRules:
    """The `recommend` and `items` settings, with their tables opened. Id columns have the history's names."""

    n: int = 10
    exclude_seen: bool = True
    business_rules: Sequence[Rule] = ()
    users: InputTable | None = None  # only these get lists
    erasure_filter: ErasureFilter | None = None  # applies to those of `users` who have no history
    only_changed: bool = False
    items: InputTable | None = None
    attributes: Sequence[str] = ()  # columns of `items` that cold-start items are embedded by
    separator: str = "|"
    max_drop: float = 1  # the fraction of the model's history that a given one may lack
    rerank: bool = True  # false ranks by the first stage alone
    max_miss_rate: float = 0.0025  # of a sample's exact rows, which is half of what all lists may lack; 0 is exact
    match_counts: MatchCounts = field(default_factory=MatchCounts)
    publication: Publication = field(default_factory=Publication)

    @property
    def adds_untrained_items(self) -> bool:
        return any(rule.adds_untrained_items for rule in self.business_rules)

    def iterate_rules(self, kind: type[RuleT]) -> Iterator[RuleT]:
        """Yield the business rules that are instances of `kind`, in the order of application."""
        return (rule for rule in self.business_rules if isinstance(rule, kind))

    def select_rules(self, *kinds: type[Rule]) -> ListRules:
        """Return a copy with only the business rules of the given `kinds`."""
        return replace(self, business_rules=[rule for rule in self.business_rules if isinstance(rule, kinds)])

    def get_item_columns(self) -> list[tuple[str, str]]:
        """Return the (setting key, column name) of each column of the item table that is read."""
        rule_columns = [entry for rule in self.business_rules for entry in rule.item_columns.items()]
        return [*(("items.attributes", name) for name in self.attributes), *rule_columns]

    def attach_match_counts(self, metadata: ModelMetadata | None, overrides: Settings | None = None) -> ListRules:
        """Return rules that are checked against the match counts in `metadata`, except for tables in `overrides`."""
        overridden = get_explicit_settings(overrides) if overrides else {}
        counts = metadata.gate.references if metadata and self.max_drop < 1 else {}
        previous = {key: count for key, count in counts.items() if key.partition(" ")[0] not in overridden}
        return replace(self, match_counts=MatchCounts(previous))


def _create_rules(settings: Settings, open_table: TableOpener, kind: type[Rule] = Rule) -> list[Rule]:
    rule_classes = [rule_class for rule_class in RULES if issubclass(rule_class, kind)]
    return [rule for rule_class in rule_classes if (rule := rule_class.from_settings(settings, open_table))]


def create_evaluation_rules(settings: Settings) -> ListRules:
    """Return the options that lists are evaluated with. Only the score adjustments that read no table apply."""
    adjustments = [rule for rule in _create_rules(settings, lambda _: None, ScoreAdjustment) if not rule.item_columns]
    return ListRules(settings.recommend.n, settings.recommend.exclude_seen, adjustments, rerank=settings.blend.rerank)


def open_list_rules(
    settings: Settings,
    read_table: Callable[[str], InputTable],
    tables: Mapping[str, InputTable] | None = None,
    publication: Publication | None = None,
) -> ListRules:
    """Create every rule that `settings` ask for.

    `read_table` opens a path that a setting names. `tables` has tables to use instead, by the setting's dotted key.
    """

    def open_table(key: str) -> InputTable | None:
        if tables and key in tables:
            return tables[key]
        try:
            return read_table(path) if (path := settings.get_value(key)) else None
        except InputError as error:
            raise InputError(f"{key}: {error} To do without it, set {key} to nothing.") from None

    rules = ListRules(
        n=settings.recommend.n,
        exclude_seen=settings.recommend.exclude_seen,
        business_rules=_create_rules(settings, open_table),
        users=open_table("recommend.users"),
        only_changed=settings.recommend.only_changed,
        attributes=settings.items.attributes,
        separator=settings.items.separator,
        max_drop=settings.gate.max_drop,
        rerank=settings.blend.rerank,
        publication=publication or Publication(),
    )
    if not (item_columns := rules.get_item_columns()):
        return rules
    if not (items := open_table("items.path")):
        raise InputError(
            f"{item_columns[0][0]} needs items.path (in Python, items=), the table that has a row for each item."
        )
    return replace(rules, items=items)
