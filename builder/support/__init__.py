"""Answering a customer: what their environment lacks, how to rebuild it, and how to repair it."""
