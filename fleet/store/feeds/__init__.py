"""A job's log, results and profile. Each feed is a Redis stream whose older entries move to object storage."""
