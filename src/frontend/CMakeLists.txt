runnel_module(frontend PUBLIC runnel_service runnel_hub)
