"""The past of a thread that is held, to go back into."""

from __future__ import annotations

from .format import FORMAT
from .journal import Journal
from .reading import read_entries
from .timeline import Timeline


async def timeline_of(journal: Journal) -> Timeline:
    thread_id, saved = journal.lease.thread_id, journal.saved
    if journal.lease.seq and saved.format < FORMAT:  # Its messages get their ids stored.
        await journal.write_base(saved.status())
    found = await read_entries(journal.store, thread_id, everything=True)
    return Timeline((data for data, _ in found[1]) if found else (), thread_id)
