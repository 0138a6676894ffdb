"""Fine-tuning language models on chats, preferences and rewards. It needs `pip install "stretto[text]"`."""
