"""A Hugging Face image-text-to-text model behind the decoder seam."""
