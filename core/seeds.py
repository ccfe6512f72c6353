"""Seeds that depend on what they are for, never on the order in which they are drawn."""

import hashlib

SEED_LIMIT = 2**53  # Every seed is exact as a float64, so seed / SEED_LIMIT is uniform on [0, 1).


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % SEED_LIMIT
