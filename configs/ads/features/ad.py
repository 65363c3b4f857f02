"""The candidate ad and its advertiser: one lookup gives the key of the next."""

import fulmen as fm

from sources import ad_events, ads, advertisers, candidate

ad = ads.lookup(ad_id=candidate.ad_id)
company = advertisers.lookup(advertiser=ad.advertiser)


def smoothed_ctr(events):
    """Clicks per impression, starting from 1 in 20 so that a few events cannot swing it."""
    return (events.where(action="click").count() + 1) / (events.where(action="impression").count() + 20)


@fm.feature
def advertiser():
    """Who pays for this ad."""
    return ad.advertiser


@fm.feature
def advertiser_rating():
    """From 1 to 5."""
    return company.rating


@fm.feature(owner="ranking", tags=["ctr"])
def ad_ctr_7d():
    """How all users responded to this ad in the last week."""
    return smoothed_ctr(ad_events.lookup(ad_id=candidate.ad_id).within("7d"))


@fm.feature(owner="ranking", tags=["ctr"])
def advertiser_ctr_1d():
    """How all users responded to any ad of this advertiser in the last day."""
    return smoothed_ctr(ad_events.lookup(advertiser=ad.advertiser).within("1d"))
