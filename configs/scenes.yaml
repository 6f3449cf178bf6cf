# The sentence captioner and its memory on generated scenes. It downloads nothing; `memcap demo` runs it.
data:
  scenes: {train: 1000, val: 60, test: 100, max_objects: 2}
encoder:
  kind: builtin
model:
  kind: lstm
  min_count: 1
  lstm: {embedding: 32, hidden: 96, attention: 48, dropout: 0.1, feature_dropout: 0.0, word_dropout: 0.1}
train:
  threads: 1
  epochs: 5
  batch_images: 16
  learning_rate: 1.0e-2
  label_smoothing: 0.0
decode:
  max_tokens: 40
memory:
  mixing: {temperature: 1.0}
  tune: {weights: [0.3, 0.6, 0.9], temperatures: [0.3], ks: [8], consensus: []}
evaluate:
  meteor: false
