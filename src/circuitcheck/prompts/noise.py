"""Tokens whose embedding gets seeded noise, as in ROME's corruption (Meng et al. 2022).

Such a token is an id like any other, so twins, donors and the store need nothing more. Its low bits are the plain
token, and the rest say how much noise and which draw.
"""

import numpy as np
import xxhash

_SCALE_AT, _DRAW_AT = 24, 40
_DRAWS = 2**23  # So that an id fits 63 bits.


def noised(token: int, scale: float, seed: object) -> int:
    draw = xxhash.xxh3_64_intdigest(ascii(seed).encode()) % _DRAWS
    return token | round(scale * 100) << _SCALE_AT | draw << _DRAW_AT


def plain[Ids: (int, np.ndarray)](ids: Ids) -> Ids:
    return ids % 2**_SCALE_AT


def noise_of(token: int, width: int) -> np.ndarray:
    """In standard deviations of the embedding."""
    scale = token % 2**_DRAW_AT >> _SCALE_AT
    return np.random.default_rng([plain(token), token >> _DRAW_AT]).normal(0, scale / 100, width)
