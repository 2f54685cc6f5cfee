"""The kinds of label. Each objective implements label parsing, head, loss, decoding and metrics."""
