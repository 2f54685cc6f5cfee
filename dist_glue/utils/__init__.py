"""Domain-independent helpers: files, schemas, signals, CSV output and the console."""
