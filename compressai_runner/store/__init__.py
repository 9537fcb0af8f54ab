"""The files of a run, for those who write them and those who only read."""
