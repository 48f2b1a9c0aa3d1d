"""Attention for Hopper GPUs, in Gluon.

Both directions are persistent kernels. A *tile* is a block of rows of one head that stays in shared
memory (its *own* side: queries forward, keys backward) while blocks of the *other* side stream past.
Single warps claim tiles and issue copies; warpgroups of four warps, each with 64 of the tile's
rows, do the arithmetic.
"""
