"""Jobs as they are stored: submissions, requests, records, code and outputs."""
