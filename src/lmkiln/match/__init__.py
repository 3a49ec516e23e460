"""Answering a question from a sheet or from documents, and knowing when it cannot be done."""
