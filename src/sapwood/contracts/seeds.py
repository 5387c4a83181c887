"""Seeds that follow from what they are for, so that nothing depends on the order of events."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
