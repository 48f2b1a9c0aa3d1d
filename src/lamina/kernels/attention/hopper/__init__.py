"""Attention for Hopper GPUs, in Gluon.

Both directions are persistent kernels. A *tile* is 128 rows of one head that stay on the processor
(its *own* side: queries forward, keys backward) while blocks of the *other* side stream past.
Single warps claim tiles and issue copies. Two warpgroups of four warps, each with 64 of the tile's
rows, do the arithmetic. ``single`` has the one exception.
"""
