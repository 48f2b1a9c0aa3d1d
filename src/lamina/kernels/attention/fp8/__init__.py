"""Attention on Hopper's FP8 tensor cores. The main kernels are scheduled like those of ``hopper``.

Passes before each main kernel write FP8 copies of its operands, in which every sequence starts a
new block of 128 rows and is padded with zeros. A value is its FP8 number times a *unit*: a power of
two for each tensor, sequence and key head, taken from the largest norm of a row.

Four things keep the error down. Keys lose their common offset, which softmax does not see. Each
channel is made about as large in the queries as in the keys, and then both are rotated alike, which
spreads a large channel over 64. The scores, whose error the exponential magnifies, are products of
those rows as 8-bit integers, which the tensor cores multiply as fast and which have under half of
E4M3's error. And long sums are added up in float32, since the tensor cores keep only 14 bits of
theirs.
"""
