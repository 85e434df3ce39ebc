runnel_module(jinja PUBLIC runnel_base)
