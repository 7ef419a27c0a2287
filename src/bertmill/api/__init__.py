"""The implementation of `bertmill.run` and `bertmill.load`."""
