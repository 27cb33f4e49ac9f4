"""Where things are kept: state and streams in Redis, everything durable in a folder or bucket."""
