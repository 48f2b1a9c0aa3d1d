"""The storage of a KV cache, and attention that reads it."""
