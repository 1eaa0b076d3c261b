"""Exact, fast meta-gradients (`meta`), few-shot style transfer (`style`), and one model for many clients (`kyc`)."""

__all__: list[str] = []
