"""Text encoders: T5's and CLIP's, through transformers."""
