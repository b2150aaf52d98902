"""The part of `sapwood diff` that runs inside each Python process of a script.

The script may belong to another environment, so these files import nothing but torch, NumPy and Sapwood.
"""
