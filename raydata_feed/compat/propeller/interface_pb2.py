"""The messages of Propeller's `interface.proto`."""

from raydata_feed.formats.slots_pb2 import Slot, Slots

__all__ = ["Slot", "Slots"]
