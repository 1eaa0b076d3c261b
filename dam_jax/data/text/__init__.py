"""Words, sentences and typesetting: what is done with a text once it has been read."""
