"""What the rewriter is compared with: `infill`, the paper's own loss, and the five systems of its tables."""
