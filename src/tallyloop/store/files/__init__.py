"""Images and documents, which are stored once each and apart from the messages that have them."""
