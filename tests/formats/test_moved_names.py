"""The table through which stored pickles find code that has moved."""

import importlib
import importlib.util
import io
import pickle

import pytest

from fleet.system import pickles


@pytest.mark.parametrize(("old", "new"), pickles.MOVED.items())
def test_each_entry_leads_from_a_name_that_is_gone_to_one_that_exists(old, new):
    module, _, name = new.partition(":")
    found = importlib.import_module(module)
    if name:
        assert pickles.Unpickler(io.BytesIO()).find_class(*old.split(":")) is getattr(found, name)
    else:
        assert importlib.util.find_spec(old) is None


def test_a_module_that_a_lambda_refers_to_is_found_where_it_is_now():
    stored = b"ccloudpickle.cloudpickle\nsubimport\n(Vfleet.tune.params\ntR."
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(stored)
    assert pickles.loads(stored).__name__ == pickles.MOVED["fleet.tune.params"]
