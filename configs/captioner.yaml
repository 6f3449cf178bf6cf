# Fei's sentence captioner on your own captions. It is what jobs/train_captioner.py runs when it is given data, and also runs as
#   memcap run captioner data.source=captions.csv data.images=photos out=runs/mine
fit_to_data: true # the vocabulary, the epochs and the limit on length
encoder:
  kind: grid
  backbone: google/siglip2-base-patch16-224
  grid: 4
model:
  kind: lstm
  lstm: {embedding: 256, hidden: 384, attention: 128, dropout: 0.4}
train:
  batch_images: 24
  learning_rate: 2.0e-3
  weight_decay: 0.1
decode:
  beam: 3
memory:
  key: {kind: image_aware, context_dims: 128}
  mixing: {nearest_images: 64}
evaluate:
  images: 2000
  meteor: false
  bank_fractions: [0.125, 0.25, 0.5, 1]
