"""Rewrites that remove or merge ops that only move values."""
