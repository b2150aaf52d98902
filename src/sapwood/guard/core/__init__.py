"""The file that a failed step leaves: writing it, reading it, and checking a fix on it."""
