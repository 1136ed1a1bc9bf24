"""Teachers: their models, the forms of their knowledge, its cache, and the endpoint."""
