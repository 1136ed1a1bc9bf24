"""The error reply, which Propeller's protocol lacks."""

FAILED = b"FAILED: "
"""It starts with a tag of wire type 6, so no protobuf parser takes such a reply for `Slots`."""
