runnel_module(batch PUBLIC runnel_service PRIVATE runnel_wire libs::boost)
