"""Trains a click model on a backfill, releases it as an ONNX file, and ranks ads through a running `fulmen serve`.

The data is generated, so the AUC shows that the path works and says nothing about real ads.
"""

import argparse
import sys
from pathlib import Path

import fulmen as fm
import numpy as np
import pandas as pd

try:
    from skl2onnx import to_onnx
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
except ModuleNotFoundError as error:
    sys.exit(f"Training needs the package {error.name}: pip install 'fulmen[demo]'")

HERE = Path(__file__).parent
MODEL = "ranker"


def train(project):
    impressions = pd.read_parquet(HERE / "data" / "training_rows.parquet")
    # Each row gets the features as they stood just before the ad was shown. With `draft`, they are those of the
    # files, so that an edited feature and the weights for it can be released together.
    table = project.backfill(impressions, time="ts", model=MODEL, draft=True)
    columns = fm.to_tensors(table.drop_columns(list(impressions.columns)))
    features, clicked = np.column_stack(list(columns.values())).astype(np.float32), impressions.clicked.astype(int)
    is_earlier = (impressions.ts < impressions.ts.quantile(0.8)).to_numpy()

    model = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    model.fit(features[is_earlier], clicked[is_earlier])
    auc = roc_auc_score(clicked[~is_earlier], model.predict_proba(features[~is_earlier])[:, 1])
    print(f"Trained on {is_earlier.sum():,} generated impressions, with {len(columns)} features.")
    print(f"AUC on the {(~is_earlier).sum():,} later ones: {auc:.3f} (0.5 is chance)")

    # The exporter would give the graph a random name, and the same weights would then be a new version each time.
    exported = to_onnx(model, features[:1], name=MODEL, options={"zipmap": False})
    (HERE / "ranker.onnx").write_bytes(exported.SerializeToString())
    impressions[~is_earlier].to_parquet(HERE / "data" / "holdout.parquet", index=False)


def release(project):
    report = project.release()
    if report.rejected:
        sys.exit("\n".join(report.rejected.values()))
    print(f"Live: {MODEL}@{project.history(MODEL)['live']}")


def rank(url, user_id):
    ads = pd.read_parquet(HERE / "data" / "ads.parquet", columns=["ad_id", "advertiser", "category"])
    with fm.Client(url) as client:
        outputs = client.predict({"user_id": user_id}, candidates=ads[["ad_id"]], model=MODEL)
    best = ads.assign(chance=outputs["probabilities"][:, 1]).nlargest(5, "chance")
    print(f"\nThe best of {len(ads)} ads for user {user_id}:")
    print(best.to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="where the server listens, if not at the project's host and port")
    parser.add_argument("--user", type=int, default=7, help="whom to rank the ads for")
    options = parser.parse_args()
    try:
        project = fm.Project(HERE)
        train(project)
        release(project)
        rank(options.url or f"http://{project.settings.host}:{project.settings.port}", options.user)
    except fm.UnavailableError as error:
        sys.exit(f"{error}\nIs `fulmen serve` running?")
    except fm.FulmenError as error:
        sys.exit(str(error))
