"""CompressAI's models as codecs, the file that they write, and bundles."""
