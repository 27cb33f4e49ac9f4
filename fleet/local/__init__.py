"""The local fleet: a private Redis, a coordinator and workers, started on demand on this machine."""
