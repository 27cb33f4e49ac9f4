"""`fleet server`: the API under /v1, for named users, and the dashboard behind the same sign-in."""
