"""The connections between buddies, with a thread for each rank."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet.train.rejoining import PeerReplacedError
from fleet.train.torch.recovery.buddy_links import BuddyLinks

BUDDIES = [2, 2, 0]


@pytest.fixture
def links(monkeypatch):
    """Before each rank's wards, a stranger connects to it."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made, shared, met = [BuddyLinks(60) for _ in BUDDIES], [None] * 3, threading.Barrier(3)

    def connect(rank):
        def gather(own):
            with socket.create_connection(own[1]) as stranger:
                stranger.sendall(b"x" * 64)
            shared[rank] = own
            met.wait()
            return shared

        made[rank].connect(rank, BUDDIES, gather)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(connect, range(3)))
    yield made
    for each in (each for links in made for each in links._sockets):
        each.close()


@pytest.mark.parametrize("size", [0, 30_000_000])
def test_all_ranks_send_at_once_whatever_the_size(links, size):
    with ThreadPoolExecutor(3) as threads:
        arrived = list(threads.map(lambda rank: links[rank].exchange((rank, bytes(size))), range(3)))
    expected = [{ward: (ward, size) for ward in wards} for wards in ([2], [], [0, 1])]
    assert [{ward: (rank, len(data)) for ward, (rank, data) in each.items()} for each in arrived] == expected


@pytest.mark.parametrize("rank", [0, 2])
def test_hanging_up_on_either_end_ends_a_wait(links, rank):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(links[0].exchange, None)
        links[rank].hang_up()
        with pytest.raises(PeerReplacedError):
            waiting.result()
