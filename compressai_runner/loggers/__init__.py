"""Loggers for metrics, images and artifacts."""
