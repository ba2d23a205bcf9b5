"""Read manifests: CSV, TSV, JSON Lines and plain lines, as people really save them."""
