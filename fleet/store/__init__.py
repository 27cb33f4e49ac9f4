"""Reading and writing Fleet's data: live state and streams in Redis, and durable data in a folder or a bucket."""
