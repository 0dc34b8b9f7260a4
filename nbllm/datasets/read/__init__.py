"""Turns sources into records: files, folders and the hub, their formats, and the fields of a record."""
