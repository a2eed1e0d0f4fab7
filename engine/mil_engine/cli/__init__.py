"""The engine's commands. They parse, call the API, and print."""
