"""The byte formats: RecordIO dialects, tensor records and the manifest. See docs/formats.md."""
