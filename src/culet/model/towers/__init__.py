"""What turns an image or a clip into soft tokens: embeddings that the text model takes in place of placeholders."""
