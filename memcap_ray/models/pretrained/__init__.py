"""A Hugging Face image-text-to-text model as a decoder."""
