"""Compares arrays within tolerances, and diagnoses mismatches. It only returns records."""
