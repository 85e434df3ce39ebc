runnel_module(engine PUBLIC runnel_models runnel_tokenizer)
file(GLOB subdirectory_sources CONFIGURE_DEPENDS drafting/*.cpp disk/*.cpp)
target_sources(runnel_engine PRIVATE ${subdirectory_sources})
