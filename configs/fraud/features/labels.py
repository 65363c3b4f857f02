"""What a model learns to predict."""

import fulmen as fm

from sources import chargebacks, payment


@fm.label
def charged_back():
    """Whether the payment is disputed within 21 days. Null until the chargebacks have reached that day."""
    return chargebacks.lookup(payment_id=payment.payment_id).after("21d").count() > 0
