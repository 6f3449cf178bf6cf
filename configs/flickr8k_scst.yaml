# SCST on Flickr8k, continuing from the XE model that flickr8k.yaml trains:
#   memcap run flickr8k_scst data.dataset=runs/flickr8k/dataset train.init=runs/flickr8k/model out=runs/flickr8k_scst
train:
  epochs: 0
scst:
  epochs: 7
  batch_images: 40
  learning_rate: 3.0e-4
  final_rate: 0.3
  samples: 5
  baseline: mean
decode:
  beam: 3
  max_tokens: 24
memory:
  shards: 2
  tune: {consensus: []} # no vote, as in the paper; null tries the usual ones
