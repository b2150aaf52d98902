"""The `sapwood` command, one file to each of its commands. None imports torch until it runs."""
