"""A business rule is one class: once registered, it applies to the published lists and in `Recommender`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import Recommender
from lfm_spark.data.interactions import Interactions
from lfm_spark.rules.base import ItemFilter, ListConstraint, PairFilter, ScoreAdjustment
from lfm_spark.rules.registry import RULES
from tests.support import data


class DropLowItemsRule(ItemFilter):
    """Lists no item below 20."""

    @classmethod
    def from_settings(cls, settings, open_table):
        return cls()

    def filter_items(self, context, is_candidate):
        return is_candidate & (context.catalog.to_numpy() >= 20)


class DropOwnItemRule(PairFilter):
    """Does not list the item `user % 80` for a user."""

    @classmethod
    def from_settings(cls, settings, open_table):
        return cls()

    def load_excluded_pairs(self, context):
        def build_pairs(users):
            return Interactions(0, users, pa.array(range(80)), np.arange(len(users) + 1), users.to_numpy() % 80)

        return context.known_users.map(build_pairs)


class BoostItemRule(ScoreAdjustment):
    """Ranks item 1 first."""

    @classmethod
    def from_settings(cls, settings, open_table):
        return cls()

    def compute_adjustments(self, context):
        return 200.0 * (context.catalog.to_numpy() == 1)


class OneItemPerDecadeRule(ListConstraint):
    """Lists at most one item for each value of `item // 10`."""

    @classmethod
    def from_settings(cls, settings, open_table):
        return cls()

    def constrain_lists(self, context, groups):
        return replace(groups, cap_group_ids=(context.catalog.to_numpy() // 10).astype(np.int32), cap=1)


def drop_low_items(user, ranking):
    return [item for item in ranking if item >= 20]


def drop_own_item(user, ranking):
    return [item for item in ranking if item != user % 80]


def boost_item(user, ranking):
    return sorted(ranking, key=lambda item: item != 1)


def keep_first_of_each_decade(user, ranking):
    item_by_decade = {}
    for item in ranking:
        item_by_decade.setdefault(item // 10, item)
    return list(item_by_decade.values())


@pytest.fixture
def register_rule():
    """A function that appends a rule class to `RULES` until the end of the test."""
    built_in_rules = list(RULES)
    yield RULES.append
    RULES[:] = built_in_rules


@pytest.mark.parametrize(
    ("rule_class", "apply_rule"),
    [
        (DropLowItemsRule, drop_low_items),
        (DropOwnItemRule, drop_own_item),
        (BoostItemRule, boost_item),
        (OneItemPerDecadeRule, keep_first_of_each_decade),
    ],
)
def test_registered_rule_applies_to_lists_and_recommender(
    lfm, shop_file, published, tmp_path, register_rule, rule_class, apply_rule
):
    without_rule = Recommender.load(published / "model")
    rankings = {user: list(dict(without_rule.recommend(user, n=80))) for user in range(240)}
    expected = {user: apply_rule(user, ranking)[:10] for user, ranking in rankings.items()}
    assert expected != data.group_items_by_user(published / "recommendations")

    register_rule(rule_class)
    lfm("run", "--input", shop_file, "--output", tmp_path, sets=data.SMALL_MODEL)
    assert data.group_items_by_user(tmp_path / "recommendations") == expected
    recommender = Recommender.load(tmp_path / "model")
    assert {user: list(dict(recommender.recommend(user))) for user in expected} == expected
