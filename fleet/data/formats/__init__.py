"""Files as blocks of rows: finding them, fetching them, and each format."""
