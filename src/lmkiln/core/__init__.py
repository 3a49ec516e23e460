"""A model as data: its architecture, weights, tokenizer and settings. Free of torch."""
