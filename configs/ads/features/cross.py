"""How the candidate ad suits this user."""

import fulmen as fm

from ad import ad, company, smoothed_ctr
from sources import candidate, request, users
from user import event_ad, history, impressions


@fm.feature(owner="ranking", tags=["ctr"])
def category_ctr_30d():
    """How this user responded to ads of the same category. The user's events are joined once for all candidates."""
    return smoothed_ctr(history.where(event_ad.category == ad.category).within("30d"))


@fm.feature
def times_shown_7d():
    """How often this user was shown this very ad in the last week."""
    return impressions.where(ad_id=candidate.ad_id).within("7d").count()


@fm.feature
def same_country():
    """Whether the advertiser is from the user's country."""
    return company.country == users.lookup(user_id=request.user_id).country
