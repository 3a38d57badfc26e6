"""This package sees what a test computes, without changing it. Nothing here runs a test."""
