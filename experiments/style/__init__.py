"""Style transfer: the headline's figures, and the paper's tables."""
