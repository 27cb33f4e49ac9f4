"""Object storage, in an S3 bucket or a folder."""
