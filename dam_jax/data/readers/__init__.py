"""A file for each format. Each gives a split's rows as `cells.Cells`, which `data.checking` turns into documents."""
