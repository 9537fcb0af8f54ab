"""Result files with chosen figures, for the tests of BD-rate and reports."""

import json
import math
from pathlib import Path
from statistics import fmean

RATES = [0.1, 0.25, 0.5, 1.0]


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return str(path)


def foreign(path, bpp=RATES, psnr=(28, 31, 34, 38), **top):
    """As CompressAI writes it."""
    return save(path, {"results": {"bpp": list(bpp), "psnr-rgb": list(psnr)}, **top})


def ours(path, factors=(1, 1, 1), names=None, size=(64, 48), rates=RATES, pixels="a", **top):
    """Image n takes `factors[n]` times the bits of the same call without factors."""
    names = names or [f"{n}.png" for n in range(len(factors))]
    rows = [
        {
            "point": point,
            "name": name,
            "width": size[0],
            "height": size[1],
            "digest": f"{pixels}{n}",
        }
        | {"bpp": rate * factor, "bpp-payload": rate * factor * 0.9}
        | {"psnr-rgb": 36 + n % 5 + 3 * math.log2(rate), "decoding_time": 0.01 * factor}
        for point, rate in enumerate(rates)
        for n, (name, factor) in enumerate(zip(names, factors, strict=True))
    ]
    results = {
        key: [fmean(row[key] for row in rows if row["point"] == n) for n in range(len(rates))]
        for key in ("bpp", "bpp-payload", "psnr-rgb", "decoding_time")
    }
    data = {"fingerprint": pixels * 8, "count": len(names)}
    content = {"name": Path(path).stem, "format_version": 1, "results": results, "data": data}
    return save(path, content | {"images": rows} | top)


def stored_run(path, config, rate, factor=1, loader="infer", pixels="a"):
    save(f"{path}/run.json", {"format_version": 1, "status": "finished", "step": 5})
    save(f"{path}/config.yaml", config)  # JSON is YAML
    name = Path(path).name
    ours(f"{path}/eval/{loader}.json", [factor] * 3, rates=[rate], pixels=pixels, name=name)
    return str(path)
