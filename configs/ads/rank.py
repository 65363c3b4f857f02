"""Trains a click model on a backfill, tests it on later rows, and ranks ads through a running `fulmen serve`.

The data is generated, so the AUC shows that the path works and says nothing about real ads.
"""

import argparse
import sys
from pathlib import Path

import fulmen as fm
import numpy as np
import pandas as pd

HERE = Path(__file__).parent
MODEL = "ranker"


class ClickModel:
    """Logistic regression on standardised columns. A null counts as the column's mean."""

    def __init__(self, features, clicked):
        features = features.astype(float)
        self.mean, self.spread = features.mean(), features.std().replace(0, 1)
        inputs = self.inputs(features)
        self.weights = np.zeros(inputs.shape[1])
        for _ in range(10):  # Newton's method, with a small ridge penalty
            chance = 1 / (1 + np.exp(-inputs @ self.weights))
            slope = inputs.T @ (chance - clicked.to_numpy()) + self.weights
            curvature = (inputs.T * chance * (1 - chance)) @ inputs + np.eye(len(self.weights))
            self.weights -= np.linalg.solve(curvature, slope)

    def inputs(self, features):
        scaled = (features[self.mean.index].astype(float) - self.mean) / self.spread
        return np.column_stack([scaled.fillna(0), np.ones(len(scaled))])

    def predict(self, features):
        return 1 / (1 + np.exp(-self.inputs(features) @ self.weights))


def auc(scores, clicked):
    """The chance that a clicked ad scores above one that was not clicked."""
    ranks = pd.Series(scores).rank()[clicked.to_numpy()]
    return (ranks.mean() - (len(ranks) + 1) / 2) / (len(scores) - len(ranks))


def train(project):
    impressions = pd.read_parquet(HERE / "data" / "training_rows.parquet")
    # Each row gets the features as they stood just before the ad was shown.
    rows = project.backfill(impressions, time="ts", model=MODEL).to_pandas()
    names = list(rows.columns[len(impressions.columns) :])
    is_earlier = rows.ts < rows.ts.quantile(0.8)
    earlier, later = rows[is_earlier], rows[~is_earlier]
    model = ClickModel(earlier[names], earlier.clicked)
    print(f"Trained on {len(earlier):,} generated impressions, with {len(names)} features.")
    print(f"AUC on the {len(later):,} later ones: {auc(model.predict(later), later.clicked):.3f} (0.5 is chance)")
    return model


def rank(model, url, user_id):
    ad_ids = pd.read_parquet(HERE / "data" / "ads.parquet").ad_id.tolist()
    with fm.Client(url) as client:
        result = client.get({"user_id": user_id}, candidates=[{"ad_id": ad_id} for ad_id in ad_ids], model=MODEL)
    if result.errors:
        sys.exit(f"The server could not compute every feature: {result.errors}")
    features = result.to_arrow().to_pandas().set_index(pd.Index(ad_ids, name="ad_id"))
    best = features.assign(chance=model.predict(features)).nlargest(5, "chance")
    print(f"\nThe best of {len(ad_ids)} ads for user {user_id}:")
    print(best.reset_index().to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="where the server listens, if not at the project's host and port")
    parser.add_argument("--user", type=int, default=7, help="whom to rank the ads for")
    options = parser.parse_args()
    try:
        project = fm.Project(HERE)
        url = options.url or f"http://{project.settings.host}:{project.settings.port}"
        rank(train(project), url, options.user)
    except fm.UnavailableError as error:
        sys.exit(f"{error}\nIs `fulmen serve` running?")
    except fm.FulmenError as error:
        sys.exit(str(error))
