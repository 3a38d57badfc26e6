"""The goldens folder: names, manifests, arrays, atomic commits and leftovers."""
