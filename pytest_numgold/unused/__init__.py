"""Goldens that no test claims: renamed, or gone."""
