"""Users' files as texts, tables and conversations."""
