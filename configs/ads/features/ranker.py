"""The columns of the model that rank.py trains, in their order."""

import fulmen as fm

fm.model(
    "ranker",
    features=[
        "ctr_7d",
        "clicks_7d",
        "session_impressions",
        "ad_ctr_7d",
        "advertiser_ctr_1d",
        "advertiser_rating",
        "category_ctr_30d",
        "times_shown_7d",
        "same_country",
    ],
)
