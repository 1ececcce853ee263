"""Selective classification with the gambler's loss."""
