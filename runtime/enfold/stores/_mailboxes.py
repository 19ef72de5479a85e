"""Finding the mailboxes that belong to a store."""

from __future__ import annotations

import threading
import weakref
from abc import abstractmethod

from ._base import Store
from ._mail import Mailboxes

_LOCK = threading.Lock()
_IN_MEMORY: weakref.WeakKeyDictionary[Store, Mailboxes] = weakref.WeakKeyDictionary()


class HasMailboxes(Store):
    """A store that keeps mail in its own database."""

    @abstractmethod
    def mailboxes(self) -> Mailboxes: ...


def mailboxes_of(store: Store) -> Mailboxes:
    """Those in the store's database, or else some in memory, which last as long as the store."""
    if isinstance(store, HasMailboxes):
        return store.mailboxes()
    with _LOCK:
        if store not in _IN_MEMORY:
            from ._memory_mail import MemoryMailboxes

            _IN_MEMORY[store] = MemoryMailboxes(weakref.proxy(store))
        return _IN_MEMORY[store]
