"""A report for people: the page report.html, and the model card."""

from regraft.report.documents import write_presentation
