"""The ad, and how it suits this user."""

import fulmen as fm

from sources import ad_events, ads, request

ad = ads.lookup(ad_id=request.ad_id)


def smoothed_ctr(events):
    """Clicks per impression, starting from 1 in 20 so that a few events cannot swing it."""
    return (events.where(action="click").count() + 1) / (events.where(action="impression").count() + 20)


@fm.feature
def advertiser():
    """Who pays for this ad."""
    return ad.advertiser


@fm.feature(owner="ranking", tags=["ctr"])
def ad_ctr_7d():
    """How all users responded to this ad in the last week."""
    return smoothed_ctr(ad_events.lookup(ad_id=request.ad_id).within("7d"))


@fm.feature(owner="ranking", tags=["ctr"])
def category_ctr_30d():
    """How this user responded to ads of the same category: one lookup gives the key of the next."""
    return smoothed_ctr(ad_events.lookup(user_id=request.user_id, category=ad.category).within("30d"))
