"""Checking, timing and tuning, driven by operators' tables of cases."""
