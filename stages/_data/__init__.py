"""Value types, the reader protocol, keyed randomness and image decoding."""
