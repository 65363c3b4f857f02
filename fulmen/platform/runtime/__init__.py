"""The plumbing that the rest shares: SQL, files, child processes and Ray."""
