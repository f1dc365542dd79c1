"""The compressed cache inside any stock transformers class."""
