"""Small raw clips, for the tests of video: a window that moves across a photo."""

from pathlib import Path

import numpy as np

STEPS = {"420": (2, 2), "422": (1, 2), "444": (1, 1)}


def moving(count=3, height=64, width=80, chroma="420", depth=8, top=100):
    """Frames of Y, U and V arrays, in limited-range BT.601."""
    import skimage.color

    photo, (down, across), frames = skimage.data.astronaut(), STEPS[chroma], []
    for n in range(count):
        window = photo[top + n : top + n + height, 150 + 2 * n : 150 + 2 * n + width]
        samples = (skimage.color.rgb2ycbcr(window) * 2 ** (depth - 8)).round()
        y, u, v = samples.astype("u1" if depth == 8 else "<u2").transpose(2, 0, 1)
        frames.append((y, u[::down, ::across], v[::down, ::across]))
    return frames


def write(path, frames, header=None, mark=b"FRAME\n"):
    """As raw samples, or as Y4M if there is a header."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    parts = [b"".join(np.ascontiguousarray(p).tobytes() for p in frame) for frame in frames]
    if header:
        parts = [f"YUV4MPEG2 {header}\n".encode(), *(mark + part for part in parts)]
    path.write_bytes(b"".join(parts))
    return path


def packets(codec, clip):
    """The bytes of each frame, from a codec that codes one at a time."""
    encode, groups = codec.encoder(clip.form), codec.schedule(clip.length)
    return [encode([planes], g).data for planes, g in zip(clip.frames(), groups, strict=True)]
