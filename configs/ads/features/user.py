"""How this user responds to ads."""

import fulmen as fm

from sources import ad_events, ads, request

history = ad_events.lookup(user_id=request.user_id)
clicks = history.where(action="click")
impressions = history.where(action="impression")

# A join: for each event, the row of its ad.
event_ad = ads.lookup(ad_id=ad_events.ad_id)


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


@fm.feature
def session_impressions():
    """Ads this user was shown since the last pause of over 30 minutes; 0 during such a pause."""
    return history.session("30m").where(action="impression").count()


@fm.feature(tags=["sequence"])
def last_clicked_ads():
    """The ten ads that this user clicked last, newest first, padded with -1."""
    return clicks.last_n("ad_id", 10).pad(10, -1)


@fm.feature(tags=["sequence"])
def last_clicked_categories():
    """The categories of those ads, place by place."""
    return clicks.last_n(event_ad.category, 10).pad(10, "")


for window in ("1h", "1d"):
    fm.feature(lambda: clicks.within(window).count(), name=f"clicks_{window}")
