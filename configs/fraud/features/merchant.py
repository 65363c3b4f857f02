"""The merchant's record, as far as it was known at the time."""

import fulmen as fm

from sources import chargebacks, payment, payments

# A join: for each payment, its chargebacks.
is_charged_back = chargebacks.lookup(payment_id=payments.payment_id).count() > 0


@fm.feature
def merchant_chargeback_rate():
    """The share charged back so far, of the payments from 7 to 37 days ago. Newer ones have had no time to be."""
    return payments.lookup(merchant=payment.merchant).within("30d", offset="7d").mean(is_charged_back)
