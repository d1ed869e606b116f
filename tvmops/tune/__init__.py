"""Searches for faster schedules, and keeps what was measured."""
