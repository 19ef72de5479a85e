"""Leases between processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import anyio
import pytest

from enfold.errors import StaleWriterError, StoreFormatError
from enfold.stores import Lease, _holders, open_store
from enfold.threads import Threads
from support.stores import add, entries, run_sql, take, write

pytestmark = pytest.mark.anyio

HOLDER = """
import socket, sys, anyio
from enfold.errors import StaleWriterError
from enfold.stores import Lease, open_store

async def main(location, ttl, host):
    if host:
        socket.gethostname = lambda: host
    store, lease = open_store(location), Lease("t")
    store.lease_ttl = float(ttl)
    async with store:
        await store.acquire(lease)
        await store.append(lease, b"theirs", "unfinished", base=True, release=False)
        input("holding\\n")
        try:
            await store.append(lease, b"late", "done", base=False, release=True)
        except StaleWriterError:
            print("refused")

anyio.run(main, *sys.argv[1:])
"""


@contextlib.contextmanager
def holder(location, *, ttl, host=""):
    """Another process, which holds thread "t" until it is sent a line."""
    command = [sys.executable, "-c", HOLDER, location, str(ttl), host]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            assert child.stdout.readline() == "holding\n"
            yield child
        finally:
            child.kill()


async def take_when_free(store):
    lease = Lease("t")
    with anyio.fail_after(30):
        while await store.acquire(lease) is None:
            await anyio.sleep(0.02)
    return lease


@pytest.mark.parametrize("reaped", [True, False])
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_a_dead_holder_on_this_machine_is_not_waited_for(location, reaped):
    async with open_store(location) as store:
        with holder(location, ttl=3600) as child:
            assert await store.acquire(Lease("t")) is None
            child.kill()
            if reaped:
                child.wait()
            else:
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            assert not (await store.read("t"))[0].leased
            assert await store.acquire(Lease("t")) == [b"theirs"]


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_dead_holder_elsewhere_has_to_expire(location):
    async with open_store(location) as store:
        with holder(location, ttl=3600, host="elsewhere") as child:
            child.kill()
        assert await store.acquire(Lease("t")) is None
        run_sql(location, "UPDATE enfold_threads SET expires = expires - 3600000")
        assert await store.acquire(Lease("t")) == [b"theirs"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_a_frozen_holder_loses_the_thread_and_cannot_write(location):
    async with open_store(location) as store:
        with holder(location, ttl=3600) as child:
            child.send_signal(signal.SIGSTOP)
            run_sql(location, "UPDATE enfold_threads SET expires = expires - 3599800")
            await add(store, await take_when_free(store), b"mine", release=True)
            child.send_signal(signal.SIGCONT)
            assert child.communicate("\n")[0] == "refused\n"
        assert await entries(store) == [b"theirs", b"mine"]


async def test_a_lease_is_renewed_while_the_loop_is_blocked(location):
    store = open_store(location)
    store.lease_ttl = 0.1
    async with store:
        await take(store)
        query = "SELECT expires FROM enfold_threads"
        [(first,)], deadline = run_sql(location, query), time.monotonic() + 30
        while run_sql(location, query)[0][0] < first + 100:
            assert time.monotonic() < deadline
            time.sleep(0.02)


async def test_renewal_does_not_win_back_a_lost_lease(location):
    store = open_store(location)
    store.lease_ttl = 0.06
    async with store:
        lost, _ = await take(store), await take(store, "other")
        run_sql(location, "UPDATE enfold_threads SET expires = 1, token = 'x' WHERE key = 1")
        query = "SELECT expires FROM enfold_threads ORDER BY key"
        before = run_sql(location, query)
        with anyio.fail_after(30):
            while (after := run_sql(location, query))[1] == before[1]:
                await anyio.sleep(0.01)
        assert after[0] == (1,)
        with pytest.raises(StaleWriterError):
            await add(store, lost, b"x")


async def test_two_stores_in_one_process_respect_each_other(location):
    async with open_store(location) as second:
        async with open_store(location) as first:
            await take(first)
            assert await second.acquire(Lease("t")) is None
        await take(second)  # the first was closed with its lease still held


async def test_stores_that_start_together_make_the_tables_once(location):
    async def start(number):
        async with open_store(location) as store:
            await write(store, str(number), b"x")

    async with anyio.create_task_group() as group:
        for number in range(8):
            group.start_soon(start, number)
    assert len(await open_store(location).threads()) == 8


async def test_missing_entries_are_reported(location):
    async with open_store(location) as store:
        await write(store, "t", b"a", b"b", b"c")
        run_sql(location, "DELETE FROM enfold_entries WHERE seq = 2")
        for call in lambda: store.read("t"), lambda: store.acquire(Lease("t")):
            with pytest.raises(StoreFormatError, match="Entries of thread 't' are missing"):
                await call()
        assert await Threads(store).delete("t")
        assert await store.read("t") is None


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
@pytest.mark.skipif(sys.platform != "linux", reason="start times are read from /proc")
async def test_a_reused_pid_is_not_taken_for_the_holder():
    machine = _holders.this_process().split(" ", 2)[2]
    parent = str(os.getppid())
    _, started = _holders._stat(parent)
    assert not _holders.is_dead(f"{parent} {started} {machine}", "token")
    assert _holders.is_dead(f"{parent} {int(started) - 1} {machine}", "token")
