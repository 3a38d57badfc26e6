"""Finds the goldens that no test claims, because their tests were renamed or are gone."""
