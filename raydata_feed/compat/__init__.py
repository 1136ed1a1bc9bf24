"""The APIs of five PaddlePaddle tools, as adapters over this library. See docs/migration.md.

Modules whose names start with an underscore are private.
"""
