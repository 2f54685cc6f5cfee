"""Reads a user's file as named columns and a stream of rows."""
