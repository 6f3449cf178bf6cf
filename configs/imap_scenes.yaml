# IMAP on generated scenes of 3 to 6 shapes, one sentence for each: XE, then a short SCST. It needs no download,
# and is sized for one CPU core. It is what jobs/train_imap.py runs with no data, and also runs as
#   memcap run imap_scenes
#   memcap study ablation imap_scenes
data:
  scenes: {style: paragraph, min_objects: 3, max_objects: 6, train: 1280, val: 100, test: 200}
encoder:
  kind: builtin
model:
  kind: imap
  min_count: 1
  imap:
    embedding_width: 16
    hidden_width: 64
    topic_width: 64
    slot_width: 32
    attention_width: 32
    dropout: 0
    max_attention_steps: 2 # the paper has 4; training time is proportional to this
train:
  threads: 1
  epochs: 5 # with 4, a seed can stop short of naming every object
  batch_images: 32
  learning_rate: 1.0e-2
  warmup: 0.05
  final_rate: 0.05
  label_smoothing: 0
  average_epochs: 0 # too short a run for an average to catch up
scst:
  epochs: 1
  batch_images: 64
  learning_rate: 2.0e-4
  baseline: greedy
  samples: 1
  average_epochs: 0
decode:
  beam: 3
  max_tokens: 70
  trigram_penalty: 0 # the model has to avoid repeating by itself
