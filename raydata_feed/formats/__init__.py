"""Bytes: the RecordIO dialects, tensor records and the manifest. See docs/formats.md."""
