"""The sweep engine."""
