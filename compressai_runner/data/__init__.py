"""Loaders, which turn files and Datasets into batches, and the download of standard sets."""
