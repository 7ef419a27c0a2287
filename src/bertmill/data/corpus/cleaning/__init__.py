"""Filters and near-duplicate removal, between the two passes of the prepare stage."""
