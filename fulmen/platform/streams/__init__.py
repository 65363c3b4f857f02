"""Kafka topics as the input of sources: their offsets, messages, and the messages that were set aside."""
