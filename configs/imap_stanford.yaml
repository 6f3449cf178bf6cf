# IMAP with the paper's settings, for the Stanford paragraphs. It needs a GPU, and has not been run on that data set.
#   memcap run imap_stanford data.source=paragraphs_v1.json data.images=visual_genome/ out=runs/stanford
# Keep the three *_split.json lists beside the source. "Ours" marks a value that the paper does not give.
encoder:
  # The paper's regions and phrases are DenseCap's. If you hold its results, add
  #   encoder.kind=densecap encoder.source=results.json
  kind: detector
  regions: 50
model:
  kind: imap
  min_count: 2 # ours
  max_sentences: 6
  max_words: 30
  imap:
    embedding_width: 512
    hidden_width: 512
    attention_width: 512
    topic_width: 512 # ours
    slot_width: 512 # ours
    dropout: 0.5 # ours
    max_attention_steps: 4
    epsilon: 1.0e-4
    word_weight: 1.0
    sentence_weight: 5.0
    time_weight: 1.0e-4
train:
  epochs: 30 # ours
  batch_images: 16 # ours
  learning_rate: 5.0e-4
  warmup: 0
  label_smoothing: 0
  average_epochs: 0
scst:
  epochs: 20 # ours
  batch_images: 16 # ours
  learning_rate: 5.0e-5
  warmup: 0
  baseline: greedy
  samples: 1
  average_epochs: 0
decode:
  beam: 3 # ours
  max_sentences: 6
  max_tokens: 186 # 6 sentences of 30 words and an ending
  trigram_penalty: 0 # the paper has none
