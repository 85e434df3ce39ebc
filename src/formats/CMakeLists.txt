runnel_module(formats PUBLIC runnel_base)

# These loops process every weight of a model, so they are vectorized in every preset.
set_source_files_properties(block_decode.cpp block_encode.cpp block_search.cpp finite.cpp fitted_block.cpp grid_decode.cpp
    PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
