"""The pre-flight memory check and its advice."""
