"""A model that is not trained, reading whole texts."""
