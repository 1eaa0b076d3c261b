"""File access: opening files, finding the files of a split, and writing results safely."""
