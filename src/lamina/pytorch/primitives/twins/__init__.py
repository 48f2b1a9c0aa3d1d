"""Plain PyTorch with the contract of each fused kernel. This is the CPU path."""
