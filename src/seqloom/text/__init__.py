"""Text and chats to token ids."""
