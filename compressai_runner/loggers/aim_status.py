"""Shows a run's status in Aim as tags and in words. Aim itself knows only whether it has ended."""

from collections.abc import Collection, Mapping
from typing import Any

REPLACED = "replaced"
_ROLLED_BACK = "rolled back"
_SOURCE_CHANGED = "source changed"
STATUS_COLOURS = {"running": "#1473E6", "finished": "#18AB6D", "interrupted": "#83899E"}
STATUS_COLOURS |= {"failed": "#E64E48", "killed": "#E64E48"}
COLOURS = STATUS_COLOURS | {_ROLLED_BACK: "#FF8C00", _SOURCE_CHANGED: "#AA50D0"}
COLOURS |= {REPLACED: "#83899E"}


def fields_of(status: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that an Aim run gets from a status, or from a whole `run.json`."""
    texts = {key: status.get(key) for key in ("status", "error")}
    return texts | {key: status.get(key) or [] for key in ("rollbacks", "source_changes")}


def description_of(status: Mapping[str, Any]) -> str:
    """Return what there is to say about a run, with a line for each event."""
    lines = [status.get("description"), status.get("error") and f"Error: {status['error']}"]
    for each in status.get("rollbacks") or ():
        lines.append(f"Went back from step {each['step']} to {each['back_to']}: {each['reason']}")
    for each in status.get("source_changes") or ():
        lines.append(f"Changed at step {each['step']}: {', '.join(each['files'])}")
    return "\n".join(f"{line.rstrip('.')}." for line in lines if line)  # the UI joins the lines


def show_tags(props: Any, fields: Mapping[str, Any]) -> None:
    """Give a run the tags for these fields in place of our earlier ones. A user's tags stay."""
    events = {_ROLLED_BACK: fields["rollbacks"], _SOURCE_CHANGED: fields["source_changes"]}
    set_tags(props, [fields["status"], *(tag for tag in events if events[tag])], COLOURS)


def set_tags(props: Any, wanted: list[str], unwanted: Collection[str] = ()) -> None:
    """Add the `wanted` tags to a run, and remove the others that are `unwanted`."""
    present = props.tags
    for tag in present:
        if tag in unwanted and tag not in wanted:
            props.remove_tag(tag)
    for tag in wanted:
        if tag and tag not in present:
            props.add_tag(tag)
    for each in getattr(props, "tags_obj", ()):  # a server's tags cannot be coloured
        if each.name in COLOURS and not each.color:
            each.color = COLOURS[each.name]
