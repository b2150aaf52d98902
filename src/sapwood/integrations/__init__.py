"""The guard inside other frameworks' loops. Each module imports its own framework, and nothing else does."""
