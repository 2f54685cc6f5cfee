"""Task definitions, file readers, splits, tokenization and batching. Imports no model or training code."""
