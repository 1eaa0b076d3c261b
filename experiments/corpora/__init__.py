"""Building the corpora from their public releases, and what reading them costs."""
