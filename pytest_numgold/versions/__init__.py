"""Other versions to run tests on: a checkout with its build, or another interpreter."""
