"""A training function's own classes, which no module on the node has, reach its DataLoader workers and come back."""

import dataclasses
import multiprocessing

import pytest
import torch

from fleet.train.torch import TorchTrainer


def fit(start_method, own_batches):
    @dataclasses.dataclass
    class Batch:
        rows: list

    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index * index

    def loop():
        if start_method:
            multiprocessing.set_start_method(start_method)
        collate = (lambda rows: Batch(rows)) if own_batches else list
        batches = list(torch.utils.data.DataLoader(Squares(), 2, num_workers=1, collate_fn=collate, timeout=100))
        if own_batches:
            assert {type(batch) for batch in batches} == {Batch}
            batches = [batch.rows for batch in batches]
        return multiprocessing.get_start_method(), batches

    return TorchTrainer(loop).fit().return_value


@pytest.mark.parametrize("own_batches", [False, True])
def test_workers_are_forked_on_every_python_and_use_the_functions_own_classes(cluster, own_batches):
    assert fit(None, own_batches) == ("fork", [[0, 1], [4, 9]])


def test_a_function_may_choose_workers_that_are_not_forked(cluster):
    assert fit("forkserver", own_batches=True) == ("forkserver", [[0, 1], [4, 9]])
