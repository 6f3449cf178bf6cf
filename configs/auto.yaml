# From a table and a folder to a tuned captioner. It chooses the method from the examples, and says why:
#   memcap run auto data.source=captions.csv data.images=photos out=runs/mine
# To choose yourself, add method=ngram, sentences, pretrained, lstm or imap. The last two train as captioner.yaml and imap.yaml say.
encoder:
  kind: grid
  backbone: google/siglip2-base-patch16-224
  grid: 4
model:
  kind: auto
  pretrained: {prompt: Write a short caption for this photo.}
memory:
  key: {kind: image_aware, context_dims: 128}
evaluate:
  meteor: false
