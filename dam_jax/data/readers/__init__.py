"""A module for each format. Each yields raw rows as `Cells`, which `rows.checking` turns into documents."""
