runnel_module(models PUBLIC runnel_ops runnel_image)
