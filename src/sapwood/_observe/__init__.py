"""Seeing each operator of a run, with its phase, module and source line."""
