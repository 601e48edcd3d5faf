"""The pattern cards, as package data."""
