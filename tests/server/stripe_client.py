"""Charges through Stripe's own SDK, against the server whose URL is the first argument."""

import sys

import stripe

client = stripe.StripeClient("sk_test_1", base_addresses={"api": sys.argv[1]}, max_network_retries=2)


def charge(amount, **options):
    return client.v1.charges.create({"amount": amount, "currency": "eur"}, options)


for amount in 1, 2, 3:
    made = charge(amount)
    assert made.amount == amount
    assert made.last_response.headers["idempotent-replayed"] == "true"

charge(4, idempotency_key="order-4")
try:
    charge(5, idempotency_key="order-4")
except stripe.StripeError as mismatch:
    assert mismatch.error.type == "idempotency_error", mismatch
else:
    sys.exit("another charge under a used key was accepted")
