"""Recipes, and the schedule of steps that a recipe becomes for one model, goal and budget."""
