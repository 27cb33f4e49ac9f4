"""The coordinator's background threads. Work that may wait for storage or the network runs here, outside its loop."""
