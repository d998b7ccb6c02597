"""The process: its threads, its settings, and what can run in it."""
