"""Estimates of a job's memory, communication and cache size, computed without loading the weights."""
