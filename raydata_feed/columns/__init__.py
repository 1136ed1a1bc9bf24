"""Field types, columns, batches and their Arrow form."""
