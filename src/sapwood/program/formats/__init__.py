"""The readers of files and of torch's graphs. Each gives a Record."""
