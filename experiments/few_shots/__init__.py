"""Does meta-learning pay where the model itself decides? See `__main__`."""
