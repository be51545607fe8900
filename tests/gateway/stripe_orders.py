"""Charges orders through Stripe's own SDK until standard input closes, and prints what became of each."""

import itertools
import os
import sys
import threading

import stripe

client = stripe.StripeClient("sk_test_hunter2", base_addresses={"api": sys.argv[1]}, max_network_retries=2)
numbers, done = itertools.count(), threading.Event()


def charge(order):
    """Sends the order again, under its key, for as long as no answer forbids that."""
    while True:
        try:
            fields = {"amount": 5, "currency": "eur", "description": order}
            made = client.v1.charges.create(fields, {"idempotency_key": order})
            return "charged" if made.id == f"ch_{order}" else "misdelivered"
        except stripe.StripeError as error:
            if error.headers.get("stripe-should-retry") == "false":
                return error.headers["request-outcome"]


def work():
    while not done.is_set():
        order = f"order-{next(numbers)}"
        os.write(1, f"{order} {charge(order)}\n".encode())


for _ in range(32):
    threading.Thread(target=work).start()
sys.stdin.read()
done.set()
