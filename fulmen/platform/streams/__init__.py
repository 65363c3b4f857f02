"""Kafka topics as the input of sources: their settings, offsets, messages, and the messages that were set aside."""
