"""Finding data files, and reading Parquet, CSV, JSON and images as blocks of rows."""
