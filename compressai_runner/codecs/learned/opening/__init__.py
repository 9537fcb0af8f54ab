"""Opens runs, checkpoints, bundles and the zoo's models as codecs."""
