"""The tables and figures of the DAML-ATM paper. docs/results/reproducing.md maps each to its command."""
