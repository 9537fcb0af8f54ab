"""Standard codecs, from JPEG to x265. Each module here registers its own in `CODECS`."""
