runnel_module(grammar PUBLIC runnel_tokenizer)
