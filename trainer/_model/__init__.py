"""`Model`, with its weights and its objective."""
