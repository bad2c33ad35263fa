"""The command lines of serving engines."""
