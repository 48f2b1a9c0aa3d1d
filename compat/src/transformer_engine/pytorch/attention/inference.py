"""The KV cache."""

from lamina.pytorch.attention.inference import (
    InferenceParams,
    KVCacheManager,
    NonPagedKVCacheManager,
    PagedKVCacheManager,
)
