"""Users, ads, advertisers, impressions and clicks. The data is generated: no real person, ad or click is in it."""

import fulmen as fm

# A request is one user and many candidate ads.
request = fm.request({"user_id": int})
candidate = fm.candidate({"ad_id": int})

# `action` is "impression" or "click". Only a click has a price. An ad's category is in `ads` alone.
ad_events = fm.events(
    "ad_events",
    {"user_id": int, "ad_id": int, "advertiser": str, "action": str, "price": float},
    time="ts",
    keys=["user_id", "ad_id", "advertiser"],
)

users = fm.table("users", {"user_id": int, "country": str}, key="user_id")
ads = fm.table("ads", {"ad_id": int, "advertiser": str, "category": str}, key="ad_id", time="updated_at")
advertisers = fm.table("advertisers", {"advertiser": str, "country": str, "rating": float}, key="advertiser")
