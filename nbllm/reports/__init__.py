"""Sentences, tables and pages from results. Nothing here runs a model or writes one."""
