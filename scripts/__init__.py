"""What builds, tests and describes the project."""
