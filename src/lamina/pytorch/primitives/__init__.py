"""Single steps of work without autograd: fused kernels, their plain PyTorch twins, and GEMMs."""
