"""Field types, columns, batches and their Arrow form.

`column.py` has the three layouts in which all columns are held, and `field_type.py` the interface
through which a type gives meaning to them. `types/` has a file for each type.
"""
