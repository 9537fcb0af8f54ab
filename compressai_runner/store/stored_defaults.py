"""Lets a stored run go on under the config that started it, although a default has changed."""

from dataclasses import replace

from compressai_runner.config.loading import Config
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config

EARLIER = {"colour_range": "full", "matrix": "bt709"}


def with_stored_defaults(config: Config) -> Config:
    """Return the config with the earlier defaults of video that its run has, where it sets none."""
    task, folder = config.data["task"], RunFolder(config.folder)
    if task["type"] != "video" or not folder.has_results:
        return config
    stored = stored_config(folder).get("task", {})
    unset = (key for key in EARLIER if f"task.{key}" not in config.origins)
    kept = {key: EARLIER[key] for key in unset if stored.get(key) == EARLIER[key]}
    return replace(config, data=config.data | {"task": task | kept})
