"""Reads CompressAI-Trainer's configs. Only `composing` knows of OmegaConf and Hydra."""
