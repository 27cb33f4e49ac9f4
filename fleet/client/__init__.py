"""The Python SDK: submitting jobs, following them and reading their results."""
