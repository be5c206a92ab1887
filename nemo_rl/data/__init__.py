"""From files to prompts: reading rows, recognising their shape, rendering chats and ordering them."""
