"""Helpers that know nothing about inference: input checks, logging, locks and machine limits."""
