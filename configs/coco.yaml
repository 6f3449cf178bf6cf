# Fei's sentence captioner on COCO, with detected regions as in the paper. It needs GPUs, and has not been run on COCO.
#   memcap run coco data.source=dataset_coco.json data.images=coco/ out=runs/coco
# Our copy of the paper gives no settings, so these follow common practice for attention LSTMs on the Karpathy split.
encoder:
  # If you hold bottom-up features, add encoder.kind=bottom_up encoder.source=trainval_36.tsv
  kind: detector
  regions: 36
model:
  kind: lstm
  min_count: 5
  max_words: 20
  lstm: {embedding: 512, hidden: 1024, attention: 512, dropout: 0.5}
train:
  epochs: 20
  batch_images: 64
  learning_rate: 5.0e-4
  weight_decay: 0.05
scst:
  epochs: 15
  batch_images: 64
  learning_rate: 5.0e-5
decode:
  beam: 3
  max_tokens: 30
memory:
  shards: 8
