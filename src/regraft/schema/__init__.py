"""Strict configs, and errors that point at the line to change."""

from regraft.schema.document import Document, Settings, as_document, load_config, parse_config, read_document
from regraft.schema.record import Record
from regraft.schema.strict import Count, Invalid, KeyPath, Positive, Size, Strict, under, validated

__all__ = [
    "Count",
    "Document",
    "Invalid",
    "KeyPath",
    "Positive",
    "Record",
    "Settings",
    "Size",
    "Strict",
    "as_document",
    "load_config",
    "parse_config",
    "read_document",
    "under",
    "validated",
]
