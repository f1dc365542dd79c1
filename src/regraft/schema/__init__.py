"""Strict configs, and errors that point at the line to change."""

from regraft.schema.document import Document, Settings, as_document, load_config, merged, parse_config
from regraft.schema.strict import Count, Invalid, KeyPath, Positive, Record, Size, Strict, under, validated
