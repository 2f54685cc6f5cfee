"""Any text encoder or decoder-only model that `AutoModel` loads, run through transformers' own modules."""
