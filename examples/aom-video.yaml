# AV1 in low delay, by libaom's own programs, which Debian has in aom-tools. The setting is the
# quantiser, from 0 to 63:
#
#   compressai-runner evaluate command:20,35,50:template=aom-video.yaml --data uvg --out aom.json
name: AV1 aomenc
format: y4m
suffix: .obu
encode:
  - aomenc
  # No frame waits for a later one, and only the period places key frames.
  - --passes=1
  - --lag-in-frames=0
  - --kf-min-dist={intra_period}
  - --kf-max-dist={intra_period}
  - --cpu-used=6
  - --threads=1
  - --tune=psnr
  - --end-usage=q
  - --cq-level={setting}
  - --bit-depth={depth}
  - --obu
  - --output={bitstream}
  - "{input}"
decode: [aomdec, "--output={output}", "{bitstream}"]
