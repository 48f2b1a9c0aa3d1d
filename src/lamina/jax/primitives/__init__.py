"""Operations on one device's arrays: kernels on a GPU, and their jax.numpy references elsewhere."""
