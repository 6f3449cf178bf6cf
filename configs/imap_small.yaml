# IMAP for a CPU and a few hundred photos with one paragraph each, from raw images:
#   memcap run imap_small data.source=paragraphs.jsonl data.images=. out=runs/rooms
encoder:
  kind: detector
  regions: 10
model:
  kind: imap
  min_count: 3
  max_sentences: 6
  max_words: 16 # a batch takes as long as its longest paragraph
  imap:
    embedding_width: 64
    hidden_width: 128
    topic_width: 128
    slot_width: 64
    attention_width: 32
    dropout: 0.3
    max_attention_steps: 2
train:
  threads: 1
  epochs: 30
  batch_images: 24
  learning_rate: 5.0e-3
  weight_decay: 0.1
decode:
  beam: 3
  max_sentences: 6
  max_tokens: 102
  trigram_penalty: 2 # so small a set does not teach the keys to prevent repeats
