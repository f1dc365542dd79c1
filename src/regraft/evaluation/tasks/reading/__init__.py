"""A user's file of questions, in the layouts that people and their tools keep them in."""
