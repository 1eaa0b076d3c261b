"""Tracing, interpreting and rewriting jaxprs. All code that depends on JAX's internals is here."""
