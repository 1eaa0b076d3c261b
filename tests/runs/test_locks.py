"""A bucket's lease, on a folder that stands in for one."""

import pytest
from etils import epath

from dam_jax.errors import InputError
from dam_jax.runs import locks


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A local folder, taken for a bucket."""
    monkeypatch.setattr(locks.storage, "is_local", lambda path: False)
    monkeypatch.setattr(locks.storage, "forget_listings", lambda path: None)
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)
    return epath.Path(tmp_path)


def test_a_second_writer_is_refused_until_the_first_has_ended(folder):
    with locks.held(folder), pytest.raises(InputError, match="another process is writing"), locks.held(folder):
        pass
    assert not (folder / locks.FILE).exists()
    with locks.held(folder):
        assert (folder / locks.FILE).exists()


def test_the_lease_of_a_dead_writer_is_taken_over(folder, monkeypatch):
    monkeypatch.setattr(locks, "_TIMEOUT_SECONDS", 0.2)
    (folder / locks.FILE).write_text("dead")
    with locks.held(folder):
        assert (folder / locks.FILE).read_text() != "dead"


def test_a_writer_that_was_taken_for_dead_stops_and_leaves_the_new_lease(folder, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 1.0)
    with locks.held(folder):
        locks.require_still_held(folder)
        (folder / locks.FILE).write_text("another")
        with pytest.raises(InputError, match="taken over"):
            locks.require_still_held(folder)
    assert (folder / locks.FILE).read_text() == "another"
