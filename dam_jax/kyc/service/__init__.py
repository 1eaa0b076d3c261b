"""The HTTP service behind `dam kyc serve`. Its routes are public; these modules are not."""

__all__: list[str] = []
