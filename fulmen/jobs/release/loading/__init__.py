"""Running definition files in a child process, so that one that hangs, exits or crashes fails alone."""
