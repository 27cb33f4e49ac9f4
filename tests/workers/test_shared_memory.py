"""The worker's buffers are used again only when nothing refers to them, and never take the node's last memory."""

import hashlib
import mmap

import pytest

from fleet.model.limits import GIB, MIB
from workers.node import hardware, shared_memory
from workers.node.shared_memory import SharedMemory, Use

USE = Use("job", 0, 0)


@pytest.fixture
def memory():
    return SharedMemory(8 * MIB)


def test_a_buffer_is_used_again_only_once_released_and_only_by_the_same_rank_of_the_same_job(memory):
    first = memory.take(USE, MIB, "t")
    first_id, second = first.buffer.id, memory.take(USE, MIB, "t")
    assert second.buffer.id != first_id
    first.path.write_bytes(b"x" * MIB)
    del first
    for other in (Use("other", 0, 0), Use("job", 1, 0)):
        assert memory.take(other, MIB, "t").path.read_bytes() == bytes(MIB)
    assert memory.take(USE, MIB, "later").buffer.id == first_id


def test_a_state_that_grows_gets_a_new_buffer_and_the_old_ones_pages_go_although_a_rank_has_them_mapped(memory):
    lease = memory.take(USE, MIB, "t")
    with mmap.mmap(lease.buffer.file.fileno(), MIB) as mapped:
        del lease
        assert memory.ids_for("job", 0) != [memory.take(USE, 2 * MIB, "t").buffer.id]
        assert (mapped.size(), memory.used_bytes) == (0, 2 * MIB)


def test_the_limit_and_the_nodes_free_memory_are_both_respected_and_idle_buffers_make_way(memory, monkeypatch):
    held = memory.take(USE, 6 * MIB, "t")
    assert memory.take(Use("other", 0, 0), 3 * MIB, "t") is None
    del held
    assert memory.take(Use("other", 0, 0), 3 * MIB, "t")
    monkeypatch.setattr(hardware, "free_memory", lambda: hardware.find_memory() // 10)
    assert (memory.take(USE, MIB, "t"), memory.used_bytes) == (None, 0)


def test_an_ended_attempts_buffers_wait_for_its_restart_but_not_for_long_nor_beside_another_job(memory, monkeypatch):
    held = memory.take(USE, MIB, "ended")
    memory.take(USE._replace(rank=1), 2 * MIB, "ended"), memory.take(USE._replace(rank=2), 4 * MIB, "live")
    memory.trim({"live"}), memory.trim({"live"}, for_job="job")
    assert memory.used_bytes == 7 * MIB
    memory.trim({"live"}, for_job="other")
    assert memory.used_bytes == 5 * MIB
    del held
    monkeypatch.setattr(shared_memory, "_IDLE_S", -1)
    memory.trim({"live"})
    assert memory.used_bytes == 4 * MIB
    monkeypatch.setattr(hardware, "free_memory", lambda: 0)
    memory.trim({"live"})
    assert memory.used_bytes == 0


def test_a_running_job_keeps_one_idle_buffer_for_each_use(memory, monkeypatch):
    assert len({lease.buffer.id for lease in [memory.take(USE, MIB, "live") for _ in range(3)]}) == 3
    monkeypatch.setattr(shared_memory, "_IDLE_S", -1)
    memory.trim({"live"})
    assert memory.used_bytes == MIB


def test_a_stored_file_can_be_copied_out_until_its_buffer_is_lent_again(memory, tmp_path):
    lease, digest = memory.take(USE, MIB, "t"), hashlib.sha256(bytes(MIB)).hexdigest()
    lease.buffer.sha256 = digest
    del lease
    assert memory.copy_out(digest, tmp_path / "copy", GIB)
    assert (tmp_path / "copy").read_bytes() == bytes(MIB)
    memory.take(USE, MIB, "t")
    assert not memory.copy_out(digest, tmp_path / "copy", GIB)


def test_free_memory_is_what_the_cgroup_leaves_with_its_page_cache_counted_as_free(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {30 * MIB}\nfile {60 * MIB}\nshmem {20 * MIB}\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path), monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "cgroup")
    assert hardware.free_memory() == 50 * MIB
