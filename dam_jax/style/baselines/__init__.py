"""The baselines: infilling, the DAML-ATM paper's own loss, and the five comparison systems of its tables."""
