"""The tables and figures of the DAML-ATM paper. docs/reproducing.md maps each to its command."""
