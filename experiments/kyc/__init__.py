"""KYC's tables and figures."""
