# IMAP on your own paragraphs. It is what jobs/train_imap.py runs when it is given data, and also runs as
#   memcap run imap data.source=reports.jsonl data.images=images out=runs/reports
fit_to_data: true # the widths, the epochs and the limits on length
encoder:
  kind: grid
  backbone: google/siglip2-base-patch16-224
  grid: 4
model:
  kind: imap
  imap:
    language: false # a grid has no phrases. For photos, add encoder.kind=detector model.imap.language=true
    whole_image: true
    sentence_balance: 0.3
train:
  weight_decay: 0.1
  label_smoothing: 0
decode:
  beam: 1
  trigram_penalty: 2
  drop_repeats: true
memory:
  key: {kind: image_aware, context_dims: 128}
  mixing: {nearest_images: 64}
  # No vote is tried: on the X-ray reports it scores no better, and takes twice as long.
  tune: {images: 250, weights: [0.3, 0.6, 0.9], temperatures: [0.1, 1.0], ks: [], consensus: []}
evaluate:
  images: 2000
  meteor: false
  bank_fractions: [0.125, 0.25, 0.5, 1]
