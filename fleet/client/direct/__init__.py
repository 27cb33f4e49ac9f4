"""The backend that talks to Redis and storage itself."""
