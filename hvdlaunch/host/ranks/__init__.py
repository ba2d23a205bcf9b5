"""Start, watch and kill one attempt's ranks."""
