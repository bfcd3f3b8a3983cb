"""Measurements compared with claims, as typed results; and the record of verdicts."""
