"""The user's rows: reading them, the types of their own columns, and cutting them into blocks."""
