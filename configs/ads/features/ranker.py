"""The model that rank.py trains: its columns in their order, and its weights."""

from pathlib import Path

import fulmen as fm

# The example comes untrained, and rank.py writes these two files. Once you keep them with the code, name them outright.
is_trained = Path("ranker.onnx").exists()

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
    onnx="ranker.onnx" if is_trained else None,
    holdout="data/holdout.parquet" if is_trained else None,
)
