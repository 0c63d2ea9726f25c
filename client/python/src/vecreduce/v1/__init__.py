"""The API's messages, generated from proto/ by client/python/generate.sh."""
