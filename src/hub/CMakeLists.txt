runnel_module(hub PUBLIC runnel_base PRIVATE runnel_formats libs::curl)
