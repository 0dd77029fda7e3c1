"""Seeded damage to documents and bytes. CULET_FUZZ=100 runs a hundred times as many cases as CI does."""

import copy
import os
import random

NUMBERS = [0, -1, 1, 2, 3, 255, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63), 10**400, 0.5, -0.0, 1e-40, 1e308]
TEXTS = ["", " ", "auto", "é<turn|>\0", "\ud800", "\ufeff\r\n", "../x", "{{ 7 }}", "(", "#", "a" * 2000]
SHAPES = [None, True, False, float("nan"), [], [None], [[]], [0], [""], {}, {"type": []}, {"$ref": "#"}, {"": {}}]


def cases(count):
    """A generator for each case."""
    for seed in range(count * int(os.environ.get("CULET_FUZZ", 1))):
        yield random.Random(seed)


def damage_document(rng, document):
    """Replaces, removes, repeats or transplants up to three values."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (holder, key), (donor, donor_key) = rng.choices(places, k=2)
        match rng.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(donor[donor_key])
            case 2:
                holder[key] = holder[key] * 2 if isinstance(holder[key], list | str) else [holder[key]]
            case 3 | 4:
                holder[key] = rng.choice(TEXTS if isinstance(holder[key], str) else NUMBERS)
            case _:
                holder[key] = copy.deepcopy(rng.choice(NUMBERS + TEXTS + SHAPES * 2))
    return document


def damage_bytes(rng, data, within=None):
    """Overwrites, drops or cuts off at one place, among the first so many."""
    start, size = rng.randrange(within or len(data)), rng.choice([1, 1, 2, 4, 8])
    patch = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), bytes([data[start] ^ 1 << rng.randrange(8)])])
    overwritten = data[:start] + patch + data[start + len(patch) :]
    return rng.choice([overwritten] * 6 + [data[:start], data[:start] + data[start + size :]])


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])
