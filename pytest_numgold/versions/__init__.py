"""This package provides what reruns run on: checkouts, their builds, copies and interpreters."""
