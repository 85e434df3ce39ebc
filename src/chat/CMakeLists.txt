runnel_module(chat PUBLIC runnel_jinja runnel_grammar runnel_image)

if(RUNNEL_TESTS)
    # Constraints are tested and measured through the sampler.
    target_link_libraries(chat_test PRIVATE runnel_ops)
    if(TARGET output_bench)
        target_link_libraries(output_bench PRIVATE runnel_ops)
    endif()
    # The image tests use the delimiter tokens between image tiles.
    target_link_libraries(image_driver PRIVATE runnel_chat)
    target_link_libraries(image_test PRIVATE runnel_chat)
endif()
