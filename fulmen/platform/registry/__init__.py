"""The registry: every version of every feature, model and source, the queue of changes, and what is live."""
