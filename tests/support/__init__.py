"""Helpers, drivers and simulators that the tests share."""
