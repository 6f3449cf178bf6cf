# The Transformer decoder on Flickr8k, sized for two CPU cores:
#   memcap run flickr8k_transformer data.source=Flickr8k.token.txt data.images=images
encoder:
  kind: grid
  backbone: facebook/dinov2-small
  grid: 4
model:
  kind: transformer
  min_count: 5
  transformer: {width: 256, layers: 2, heads: 4, feed_forward: 512, dropout: 0.2}
train:
  epochs: 10
  batch_images: 24
  learning_rate: 2.0e-3
  weight_decay: 0.1
decode:
  beam: 3
  max_tokens: 30
memory:
  tune: {consensus: []} # no vote, as in the paper; null tries the usual ones
