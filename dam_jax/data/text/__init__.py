"""Text processing: word tokenisation, sentence splitting, and privacy filters."""
