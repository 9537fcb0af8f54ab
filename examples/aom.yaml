# AV1's intra coding by libaom's own programs, which Debian has in aom-tools. The setting is the
# quantiser, from 0 to 63:
#
#   compressai-runner evaluate command:20,35,50:template=aom.yaml --data kodak --out aom.json
name: AV1 aomenc
format: y4m
subsampling: 444
depth: 10
suffix: .obu
encode:
  - aomenc
  - --allintra
  - --cpu-used=6
  - --threads=1
  - --tune=psnr
  - --end-usage=q
  - --cq-level={setting}
  - --profile=1
  - --bit-depth=10
  - --limit=1
  - --obu
  - --output={bitstream}
  - "{input}"
decode: [aomdec, "--output={output}", "{bitstream}"]
