"""The published methods. A plain supervised run calls none of them."""
