"""The pattern cards' atoms, each written once per kernel language and called by every kernel."""
