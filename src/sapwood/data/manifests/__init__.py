"""Reads and writes CSV files as typed rows.

A file is read through `source`, `splitting`, `layout`, `table` and `cells`, in that order.
"""
