"""How this user responds to ads."""

import fulmen as fm

from sources import ad_events, request

history = ad_events.lookup(user_id=request.user_id)
clicks = history.where(action="click")
impressions = history.where(action="impression")


@fm.feature
def clicks_7d():
    """Ads this user clicked in the last week."""
    return clicks.within("7d").count()


@fm.feature
def impressions_7d():
    """Ads this user was shown in the last week."""
    return impressions.within("7d").count()


@fm.feature(owner="ranking", tags=["ctr"])
def ctr_7d():
    """Clicks per impression; null for a user who was shown nothing."""
    return clicks_7d() / impressions_7d()


@fm.feature
def spend_30d():
    """What advertisers paid for this user's clicks in the last month."""
    return clicks.within("30d").sum("price")


@fm.feature
def hours_since_click():
    """Null for a user who has never clicked."""
    return clicks.seconds_since_last() / 3600


for window in ("1h", "1d"):
    fm.feature(lambda: clicks.within(window).count(), name=f"clicks_{window}")
