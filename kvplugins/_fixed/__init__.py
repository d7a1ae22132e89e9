"""Keys and values at fixed shapes and addresses, for `torch.compile` and CUDA graphs."""
