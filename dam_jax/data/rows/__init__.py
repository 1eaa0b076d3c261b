"""What every format's rows go through: from a header and raw cells to a checked document."""
