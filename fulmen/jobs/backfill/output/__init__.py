"""The result: its columns, its file, its manifest, and what a later run keeps of it."""
