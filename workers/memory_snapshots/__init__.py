"""Holds a job's memory snapshots on a node, and moves them between nodes and to storage."""
