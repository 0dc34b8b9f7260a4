"""Self-contained HTML pages, with no scripts."""
