"""Marking replies as a careful person would. Its time is linear in a reply's length."""

from regraft.evaluation.tasks.marking.markers import MATCHES, Reference, contains, markers, same_reply

__all__ = ["MATCHES", "Reference", "contains", "markers", "same_reply"]
