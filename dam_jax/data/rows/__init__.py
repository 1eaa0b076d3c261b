"""The steps that all formats share: from a header and raw cells to a validated document."""
