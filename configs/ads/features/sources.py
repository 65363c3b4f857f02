"""Impressions and clicks. The data is generated: no real person, ad or click is in it."""

import fulmen as fm

request = fm.request({"user_id": int, "ad_id": int})

# `action` is "impression" or "click". Only a click has a price.
ad_events = fm.events(
    "ad_events",
    {"user_id": int, "ad_id": int, "action": str, "category": str, "price": float},
    time="ts",
    keys=["user_id", "ad_id", ("user_id", "category")],
)

ads = fm.table("ads", {"ad_id": int, "advertiser": str, "category": str}, key="ad_id", time="updated_at")
