"""`dam attribute` and `dam select` on real files, beside bergson."""
