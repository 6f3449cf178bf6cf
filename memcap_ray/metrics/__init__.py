"""The CIDEr-D reward, COCO scores and intervals."""
