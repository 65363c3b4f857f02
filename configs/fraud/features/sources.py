"""Card payments and chargebacks. The data is generated: no real person, card or payment is in it."""

import fulmen as fm

# A request is the payment to score.
payment = fm.request({"payment_id": str, "card": int, "merchant": int, "amount": float, "lat": float, "lon": float})

# The rows of one payment_id are its versions. `op` is "c" for the first, "u" for a correction and "d" for a delete.
payments = fm.events(
    "payments",
    {"payment_id": str, "card": int, "merchant": int, "amount": float, "lat": float, "lon": float, "op": str},
    time="ts",
    keys=["card", "merchant"],
    id="payment_id",
    updated_at="changed_at",
    deleted=("op", "d"),
)

# A cardholder disputes a payment days or weeks after it, and the bank reports that some days later still.
chargebacks = fm.events(
    "chargebacks", {"payment_id": str}, time="disputed_at", keys=["payment_id"], available_at="reported_at"
)
