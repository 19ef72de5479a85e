"""Any LangChain chat model."""
