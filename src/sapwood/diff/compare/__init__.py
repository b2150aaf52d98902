"""Pure functions of what the probe has recorded. They start no process and read no file but a script's source."""
