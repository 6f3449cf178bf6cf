# From a table and a folder to a tuned captioner. It chooses the method from the examples, and says why:
#   memcap run auto data.source=captions.csv data.images=photos out=runs/mine
# To choose yourself, add method=ngram, pretrained or lstm.
encoder:
  kind: grid
  backbone: google/siglip2-base-patch16-224
  grid: 4
model:
  kind: auto
  pretrained: {prompt: Write a short caption for this photo.}
  lstm: {embedding: 256, hidden: 384, attention: 128, dropout: 0.4}
train:
  batch_images: 24
  learning_rate: 2.0e-3
  weight_decay: 0.1
memory:
  key: {kind: image_aware, context_dims: 128}
evaluate:
  meteor: false
