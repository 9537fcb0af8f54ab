"""Checks a run before it starts. `checks.check_run` is the only entry point.

Every run passes through it: `train`, a dry run and the doctor's trials. Later stages and the
members of a sweep go through it beforehand too, by `experiment.check_config`.
"""
