"""Our networks and exports beside transformers' in PyTorch."""
