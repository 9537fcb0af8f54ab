"""Small raw clips, for the tests of video: a window that moves across a photo."""

import weakref
from pathlib import Path

import av
import numpy as np
from PIL import Image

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


def write_frames(folder, count, height, width):
    """As numbered PNGs, of another photo than that of `moving`."""
    import skimage.data

    folder.mkdir()
    for n in range(count):
        piece = skimage.data.coffee()[n : n + height, 200 + 2 * n : 200 + 2 * n + width]
        Image.fromarray(piece).save(folder / f"{n}.png")


def frames_held(monkeypatch):
    """A list that gets, as each raw frame is read, how many of them are still in memory."""
    from compressai_runner.media.clips import reading

    read, held, counts = reading._planes, [], []

    def watched(*arguments):
        planes = read(*arguments)
        held.append(weakref.ref(planes[0]))
        counts.append(sum(each() is not None for each in held))
        return planes

    monkeypatch.setattr(reading, "_planes", watched)
    return counts


def coded(path, frames, codec="ffv1", layout="yuv420p", *, times=None, prepare=None, **settings):
    """Frames of planes in a container, at 25 a second. `settings` are the encoder's attributes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    flags = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(str(Path(path).absolute()), "w", options=flags) as file:
        stream = file.add_stream(codec, rate=25)
        stream.height, stream.width = frames[0][0].shape
        for key, value in {"pix_fmt": layout, "thread_count": 1, **settings}.items():
            setattr(stream.codec_context, key, value)
        if prepare:
            prepare(stream)
        for time, planes in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame(stream.width, stream.height, layout)
            for plane, own in zip(frame.planes, planes, strict=True):
                np.frombuffer(plane, own.dtype).reshape(len(own), -1)[:, : own.shape[1]] = own
            frame.pts = time
            for key in settings.keys() & {"colorspace", "color_range"}:
                setattr(frame, key, settings[key])
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def packets(codec, clip):
    """The bytes of each frame, from a codec that codes one at a time."""
    encode, groups = codec.encoder(clip.form), codec.schedule(clip.length)
    return [encode([planes], g).data for planes, g in zip(clip.frames(), groups, strict=True)]
