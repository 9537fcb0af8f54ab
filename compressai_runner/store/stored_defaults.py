"""Lets a stored run go on under the config that started it, although a default has changed."""

from dataclasses import replace

from compressai_runner.config.loading import Config
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config


def with_stored_defaults(config: Config) -> Config:
    """Return the config with its run's `colour_range: full`, once the default, if it sets none."""
    task, folder = config.data["task"], RunFolder(config.folder)
    if task["type"] != "video" or "task.colour_range" in config.origins or not folder.has_results:
        return config
    if stored_config(folder).get("task", {}).get("colour_range") != "full":
        return config
    return replace(config, data=config.data | {"task": task | {"colour_range": "full"}})
