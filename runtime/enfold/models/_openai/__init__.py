"""OpenAI's Chat Completions and Responses, and the servers that speak them."""
