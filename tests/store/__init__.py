"""Folders and buckets, and what they do when storage is slow or fails."""
