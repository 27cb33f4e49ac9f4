"""For programs that import `ray.cloudpickle`."""

from pickle import load, loads

from cloudpickle import dump, dumps, register_pickle_by_value, unregister_pickle_by_value

__all__ = ["dump", "dumps", "load", "loads", "register_pickle_by_value", "unregister_pickle_by_value"]
