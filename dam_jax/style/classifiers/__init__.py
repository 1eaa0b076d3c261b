"""The classifiers that a system fits to its user's labels: `markers` reads words, and `reranker` sentences."""
