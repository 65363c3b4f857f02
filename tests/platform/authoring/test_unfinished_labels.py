"""A label whose window has not ended is null, also where an operator would skip or fill a null."""

import pytest

import fulmen as fm
from fulmen.testing import value

payments = fm.events("payments", {"card": int, "payment_id": str, "amount": int}, time="ts", keys=["card"])
chargebacks = fm.events("chargebacks", {"payment_id": str}, time="ts", keys=["payment_id"])
mine = payments.lookup(card=fm.request({"card": int}).card)
disputes = chargebacks.lookup(payment_id=payments.payment_id).after("30d").count()
early_disputes = chargebacks.as_of(payments.ts).lookup(payment_id=payments.payment_id).after("30d").count()

UNFINISHED = {
    payments: [
        {"card": 7, "payment_id": "a", "amount": 5, "ts": "2025-01-01"},
        {"card": 7, "payment_id": "b", "amount": 9, "ts": "2025-01-03"},
    ],
    chargebacks: [{"payment_id": "a", "ts": "2025-01-04"}],
}
FINISHED = {
    payments: [*UNFINISHED[payments], {"card": 8, "ts": "2025-03-01"}],
    chargebacks: [*UNFINISHED[chargebacks], {"payment_id": "z", "ts": "2025-03-01"}],
}


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (mine.after("7d").any(payments.amount > 5), True),
        (mine.after("7d").all(payments.amount > 9), False),
        (mine.after("7d").last_n("amount", 2).pad(2, 0), [9, 0]),
        (mine.sum(disputes), 1),
        (mine.sum(early_disputes), 1),
        (mine.where(disputes > 0).count(), 1),
        (mine.after("1h").any(disputes > 0), False),
    ],
)
def test_a_label_is_null_until_its_windows_have_ended(label, expected):
    assert value(label, {"card": 7}, rows=UNFINISHED, at="2025-01-02") is None
    assert value(label, {"card": 7}, rows=FINISHED, at="2025-01-02") == expected
