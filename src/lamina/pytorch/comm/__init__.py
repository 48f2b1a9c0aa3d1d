"""Moving tensors between ranks, through ``torch.distributed`` and symmetric memory."""
