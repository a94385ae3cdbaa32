"""A pipeline whose params have buckets: a machine for each, behind one set of lanes."""
