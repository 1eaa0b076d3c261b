"""Loops and their derivatives: memory budgets, appending, deferred matmuls, and scans without copies."""
