runnel_module(tokenizer PUBLIC runnel_formats PRIVATE libs::pcre2)
