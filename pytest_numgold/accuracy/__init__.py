"""This package runs the reference of `assert_accurate`, and holds a function against it."""
