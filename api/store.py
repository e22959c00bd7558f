"""The responses that later requests may refer to, kept in memory under a limit in bytes."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kapitsad.api.config import RESPONSE_STORE_BYTES

_ITEM_OVERHEAD_BYTES = 400
_RESPONSE_OVERHEAD_BYTES = 600
_POINTER_BYTES = 8


class Item(NamedTuple):
    """Items with the same id are the same, and are kept once however many responses hold them."""

    id: str
    json: bytes


@dataclass(frozen=True)
class Stored:
    head: bytes
    """The fields of the response that are its own, as JSON."""
    settings: Item
    """The fields that it repeats from its request, which the turns of a conversation share."""
    inputs: Sequence[Item]
    """The whole history before it, so that it outlives the responses that it followed."""
    outputs: Sequence[Item]

    @property
    def items(self) -> list[Item]:
        return [self.settings, *self.inputs, *self.outputs]


class ResponseStore:
    """The response that was used longest ago goes first. Safe to use from any thread."""

    def __init__(self, limit_bytes: int = RESPONSE_STORE_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._items: dict[str, Item] = {}
        self._holders: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.size_bytes = 0

    def put(self, response_id: str, response: Stored) -> None:
        with self._lock:
            inputs, outputs = tuple(map(self._hold, response.inputs)), tuple(map(self._hold, response.outputs))
            self._responses[response_id] = Stored(response.head, self._hold(response.settings), inputs, outputs)
            self.size_bytes += _own_bytes(response)
            while self.size_bytes > self._limit_bytes:
                self._release(self._responses.popitem(last=False)[1])

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
            return self._responses.get(response_id)

    def item(self, item_id: str) -> Item | None:
        return self._items.get(item_id)

    def delete(self, response_id: str) -> bool:
        with self._lock:
            if response := self._responses.pop(response_id, None):
                self._release(response)
            return response is not None

    def _hold(self, item: Item) -> Item:
        if item.id not in self._items:
            self.size_bytes += len(item.json) + _ITEM_OVERHEAD_BYTES
        self._holders[item.id] += 1
        return self._items.setdefault(item.id, item)

    def _release(self, response: Stored) -> None:
        self.size_bytes -= _own_bytes(response)
        for item in response.items:
            self._holders[item.id] -= 1
            if not self._holders[item.id]:
                del self._holders[item.id], self._items[item.id]
                self.size_bytes -= len(item.json) + _ITEM_OVERHEAD_BYTES


def _own_bytes(response: Stored) -> int:
    return len(response.head) + _RESPONSE_OVERHEAD_BYTES + _POINTER_BYTES * len(response.items)
