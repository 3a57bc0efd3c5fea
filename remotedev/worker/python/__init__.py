"""Runs the user's Python code: functions, objects and modules."""
