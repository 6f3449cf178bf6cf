# Fei's sentence captioner and its memory on Flickr8k, sized for two CPU cores:
#   memcap run flickr8k data.source=Flickr8k.token.txt data.images=images out=runs/flickr8k
# It suits other sets of a few thousand photos with short captions too.
encoder:
  kind: grid
  backbone: facebook/dinov2-small
  grid: 4
model:
  kind: lstm
  min_count: 5
  lstm: {embedding: 256, hidden: 384, attention: 128, dropout: 0.4}
train:
  epochs: 10
  batch_images: 24
  learning_rate: 2.0e-3
  weight_decay: 0.1
decode:
  beam: 3
  max_tokens: 30
memory:
  shards: 2
  tune: {consensus: []} # no vote, as in the paper; null tries the usual ones
