"""The commands, which the command line and `bertmill.run` share."""
