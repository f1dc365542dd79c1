"""Strict configs, and errors that point at the line to change."""

from regraft.schema.document import Document, load_config, parse_config, read_document
from regraft.schema.strict import Count, Invalid, KeyPath, Positive, Size, Strict, under, validated

__all__ = [
    "Count",
    "Document",
    "Invalid",
    "KeyPath",
    "Positive",
    "Size",
    "Strict",
    "load_config",
    "parse_config",
    "read_document",
    "under",
    "validated",
]
