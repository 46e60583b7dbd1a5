"""Networks, the growing head, and their PyTorch names."""
