"""This package calls an edited function on inputs that no test has, and compares the results.

`variations` chooses the inputs and `differences` judges the results, both as pure functions.
`slots`, `calls` and `snippet` run in a child, where the project's objects are.
"""
