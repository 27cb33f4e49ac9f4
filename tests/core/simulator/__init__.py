"""A whole fleet on a virtual clock, around the real core.

`scenario` draws what happens, `world` runs it, and `audit` says what must never happen. The other modules
each stand in for one real part: `redis` for Redis, `leader` for the coordinator's loop, `worker` and
`attempt` for a node, `gang` for the ranks' process group, and `storage` for S3.
"""
