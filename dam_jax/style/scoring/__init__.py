"""Measures rewrites: automatic judges, the metrics made from their verdicts, and rating sheets for people."""
