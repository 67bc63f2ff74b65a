"""Hugging Face models: finding them, reading their weights, and exporting them."""
