"""The past of a thread that is held, to go back into."""

from __future__ import annotations

from msgspec import Raw, structs

from .format import FORMAT, Entry, Position, Saved
from .journal import Journal
from .reading import read_entries
from .timeline import Timeline


async def timeline_of(journal: Journal) -> Timeline:
    thread_id, saved = journal.lease.thread_id, journal.saved
    if journal.lease.seq and saved.format < FORMAT:  # Its messages get their ids stored.
        await journal.write_base(saved.status())
    found = await read_entries(journal.store, thread_id, everything=True)
    return Timeline((data for data, _ in found[1]) if found else (), thread_id)


def as_next_turn(base: Entry, now: Saved) -> Entry:
    """Make an earlier state the thread's next turn, with what no rewind undoes."""
    base.at = structs.replace(base.at or Position(), turn=now.at.turn + 1)
    base.set |= {key: Raw(now.state[key]) for key in now.kept if key in now.state}
    base.kept, base.settled, base.past = [*now.kept], [*now.settled.values()], []
    return base


async def undo_rewind(journal: Journal, earlier: Saved) -> None:
    """Bring back the thread as it was. A pause whose timer has been dropped stays given up."""
    await journal.write_leftovers()
    if journal.saved is not earlier and not earlier.timer:
        await journal.write(as_next_turn(earlier.base(), journal.saved), earlier.status())
