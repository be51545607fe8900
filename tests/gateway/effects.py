"""The file in which a backend notes each order that it applies."""

import os
import time


def apply(headers):
    with open(os.environ["EFFECTS"], "a") as effects:
        effects.write(f"{headers.get('order')} {time.time()}\n")
