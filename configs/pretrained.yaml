# From your examples to a tuned memory for a pretrained captioner, with no training:
#   memcap run pretrained data.source=captions.csv data.images=photos out=runs/mine
# It remembers every training image, prints how long that will take, and tunes and scores on samples.
model:
  kind: pretrained
  pretrained:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    prompt: Describe this image in one short sentence.
decode:
  beam: 1
  max_tokens: 64
memory:
  mixing: {weight: 0.7} # until it is tuned
  key: {kind: image_aware, context_dims: 128}
  tune:
    images: 106
    weights: [0.4, 0.7, 0.99]
    temperatures: [0.1, 0.3]
    ks: [32]
evaluate:
  images: 210
