"""What every guarded call pays for. Nothing here explains a fault."""
