"""An OpenAI-compatible API and a web page for a model."""
