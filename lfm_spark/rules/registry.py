"""The business rules, in the order of application. To add one, subclass a class of `base`, and append it here."""

from lfm_spark.rules.base import Rule
from lfm_spark.rules.boost import BoostRule
from lfm_spark.rules.cap import CapRule
from lfm_spark.rules.control_group import ControlGroupRule
from lfm_spark.rules.cooldown import CooldownRule
from lfm_spark.rules.exclusions import ExclusionsRule
from lfm_spark.rules.grouping import GroupingRule
from lfm_spark.rules.item_age import MaxItemAgeRule, NewItemSlotsRule
from lfm_spark.rules.item_lists import AllowListRule, BlockListRule
from lfm_spark.rules.match import MatchRule
from lfm_spark.rules.novelty import NoveltyRule
from lfm_spark.rules.only_seen import OnlySeenRule

RULES: list[type[Rule]] = [
    AllowListRule,
    BlockListRule,
    MaxItemAgeRule,
    ExclusionsRule,
    CooldownRule,
    MatchRule,
    OnlySeenRule,
    NoveltyRule,
    BoostRule,
    GroupingRule,
    CapRule,
    NewItemSlotsRule,
    ControlGroupRule,
]
