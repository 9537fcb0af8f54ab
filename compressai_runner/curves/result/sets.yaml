# The standard sets. sets.py says what each key means.
# The archives' sums are those that tensorflow-datasets records, but for `other_archives`.
kodak:
  title: Kodak
  spelling: 'kodak(24)?'
  count: 24
  fingerprint: fa341789805e10e0b141d42021c271e9569129fb82a4f4591da3f238249d3488
  download:
    description: Kodak, 24 test images
    size: 15_398_401
    address: http://r0k.us/graphics/kodak/kodak
    files:
      kodim01.png: a56e27cbf5f843c048b6af1d6e090760e9c92fadba88b7dee0205918a37523bd
      kodim02.png: 4f4b74a79237e311d72cad958237b5f7088d8bce1c82305ebefe1a70e3022dfd
      kodim03.png: e25ca1ff2f0c0cb5fdfd5f9b0a0bb21ac4c3de3c84a67f35b09a85d3306249db
      kodim04.png: e3b946107c5d3441c022f678d0c3caf1e224d81b1604ba840a4f88e562de61aa
      kodim05.png: 10349e963c5c813d327852f82c1795fa4148d69fedffc4c589bee458e3ac3d53
      kodim06.png: 363510303b715d4cbc384e1ce227e466b613a09e1b71ae985882bf8e7fbd9b18
      kodim07.png: b77d3f006f42414bb242222e0482e750c0fb9e5ee8d4bed2f6f11c5605fe54a4
      kodim08.png: ba23983c76b4832ee0e8af0592664756841a16779acd69f792e268fb6d13d6e7
      kodim09.png: 6a4361c2fc194feb4edaa9f9a4a0620fb9943e460ac7fdf037fb0f6dd6607a7d
      kodim10.png: 9dfb70f5867c29ff9ed6313683f19b3d867849e40fbc0c4c54a4a89df341cf23
      kodim11.png: 7936814b58b5387fce2e4e2488b4ec830dadd95fa9520f358ddb30990b50f2b6
      kodim12.png: d78c37c2f04f23761ed2367dd77e2db584ddd4c3950833fecf89f199a8126980
      kodim13.png: bc34a3ce58dea09dce1704c997171602de90cb34d0c8503a988b77f473d39b08
      kodim14.png: 55a94550ff18f3246c4074fd32b77b0c74447c26b6ad274d564d999c0450ba6e
      kodim15.png: 7538cbb80cb9103606c48b806eae57d56c885c7f90b9b3be70a41160f9cbb683
      kodim16.png: a89c7268ccd4718ba424a99fc4643c572cf692ca6eae887185ceb4e9f11d2e54
      kodim17.png: 37afcc89fbdcb76d9518e04b2fc011027e2f4cd14b3b2f83cefd721641a47c5b
      kodim18.png: 1a9258c365988961d87a0598725b609139c303ad48a5aad6c503c3b1a87849aa
      kodim19.png: b7450b264b1b0a411390d8931b112c27905a992520fc90569dc4b920aa32bbdc
      kodim20.png: 3b46c71e3b92a563820ba32936be8330c586c41f938efd94be938386aae4328a
      kodim21.png: ac958597c82073f6bb65129c68f72b651db5b9efd82e11547d07350214bc268b
      kodim22.png: 1cee58eb1f2d9c7ebb254d208a03c783ce6cf2c4d8c2cf45e235dd23b4ce1b29
      kodim23.png: e3111a2fd4da24af15d6459ef9eacfe54106b38e27b4a21821b75c3f5d2d5baf
      kodim24.png: 1071c68372cc5a01435c2c225a5cf7d4bb803846ec08bb6b3d6721b156d7cb96
tecnick:
  title: Tecnick
  count: 100
  size: [1200, 1200]
  members: [rgb_or_1200x1200_001]
  download:
    description: Tecnick, 100 test images of 1200x1200
    size: 511_000_000
    address: https://sourceforge.net/projects/testimages/files/OLD/OLD_SAMPLING
    files:
      testimages.zip: null
    folder: RGB_OR_1200x1200
    count: 100
clic-pro-valid:
  title: CLIC professional validation
  spelling: 'clic(-?20\d\d)?-?pro(fessional)?-?val(id|idation)?'
  count: 41
  members: [alberto-montalesi-176097, zugr-108]
  download:
    name: clic2020-professional-valid
    description: CLIC 2020 professional, for validation
    size: 134_834_429
    address: https://data.vision.ee.ethz.ch/cvl/clic
    files:
      professional_valid_2020.zip: 00be38092ade2ab5163b65f7f6523d46c7bca147007f559adbb02c0afc236b7d
    other_archives:
      # From CLIC's own site, of 134,862,753 bytes. The sum is the one that public code pins.
      clic2020_professional_valid.zip: e56568e20ead6bd215b313fed260d1c98b9ba863540039f00892ab67b1e39baf
clic2020-professional:
  # CompressAI's curves under this name and the next are not of the validation sets that papers use.
  title: CompressAI's CLIC 2020 professional
clic2020-mobile:
  title: CompressAI's CLIC 2020 mobile
uvg:
  title: UVG
  count: 7
  size: [1920, 1080]
  members: [beauty, bosphorus, honeybee, jockey, shakendry, yachtride]
  noun: clip
  frame_rate: 120
clic2020-professional-train:
  title: CLIC 2020 professional, for training
  download:
    size: 2_003_385_131
    address: https://data.vision.ee.ethz.ch/cvl/clic
    files:
      professional_train_2020.zip: 54a2a684b5cbd0db91770a8695efb774fed1f612194fee68bceaf6b1c48e5d5f
clic2020-mobile-train:
  title: CLIC 2020 mobile, for training
  download:
    size: 4_042_923_971
    address: https://data.vision.ee.ethz.ch/cvl/clic
    files:
      mobile_train_2020.zip: 4bf9d890e6785426fb41cb4f43df3d8cd6db25fafcc76fc1eb629141166d6529
div2k-train:
  title: DIV2K, for training
  download:
    size: 3_530_603_713
    address: https://data.vision.ee.ethz.ch/cvl/DIV2K
    files:
      DIV2K_train_HR.zip: 9d0b9c463f6e35b6c62cc6a930ee2224f670b34c1df841a57670f9acf0f6c335
div2k-valid:
  title: DIV2K, for validation
  download:
    size: 448_993_893
    address: https://data.vision.ee.ethz.ch/cvl/DIV2K
    files:
      DIV2K_valid_HR.zip: 20dd31fd84d777bc1cf5d6b7654a3f569c0aec74458ae094122ad1d0489900fc
