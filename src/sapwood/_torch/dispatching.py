"""What lies on the stack between the call of an operator and a dispatch mode."""

DISPATCH_WRAPPERS = ("torch._dynamo", "torch._compile")
"""The modules whose frames keep the compiler out of every mode."""
