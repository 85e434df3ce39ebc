runnel_module(service PUBLIC runnel_chat runnel_engine PRIVATE runnel_hub libs::crypto)
