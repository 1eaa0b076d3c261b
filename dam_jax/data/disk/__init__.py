"""Files and folders as such: opening them, finding a split's, and where a command may write."""
