"""The features of every blend. To add one, subclass a class of `base`, and append an instance here."""

from lfm_spark.features.base import RankingFeature
from lfm_spark.features.item_timing import HorizonTrendFeature, ItemAgeFeature
from lfm_spark.features.neighbors import AttributeSimilarityFeature, NeighborFeature, SharedFollowersFeature
from lfm_spark.features.popularity import PopularityFeature
from lfm_spark.features.recent_items import RecentItemsFeature
from lfm_spark.features.repeats import RepeatFeature, RepeatTimingFeature
from lfm_spark.features.transitions import TimedTransitionFeature, TransitionFeature
from lfm_spark.features.trend import TrendFeature
from lfm_spark.features.user_factors import UserFactorsFeature
from lfm_spark.features.user_profile import UserProfileFeature

FEATURES: list[RankingFeature] = [
    UserFactorsFeature(),
    RecentItemsFeature(),
    PopularityFeature(),
    TrendFeature(),
    TransitionFeature(),
    RepeatFeature(),
    HorizonTrendFeature(),
    ItemAgeFeature(),
    RepeatTimingFeature(),
    NeighborFeature(),
    SharedFollowersFeature(),
    TimedTransitionFeature(),
    UserProfileFeature(),
    AttributeSimilarityFeature(),
]
